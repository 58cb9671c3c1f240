//! Path records, which come from following the tables as a packet would.

use softib_wire::mad::Refusal;
use softib_wire::mad::sa::path_record::*;
use softib_wire::mad::sa::{RATES, member_record};
use softib_wire::{Gid, Lid, Pkey};

use super::View;
use super::groups::Groups;
use super::table::{Bound, EXACTLY, Given, Query, Table, record};
use crate::net::subnet::{Load, PORT_MTU, Subnet};
use crate::sm::SUBNET_TIMEOUT;
use crate::sm::directory::Entry;

/// The speed that a rate's code stands for, in units of 0.5 Gb/s.
pub fn speed_of(rate: u64) -> u64 {
    RATES.iter().find(|(code, _)| u64::from(*code) == rate).map_or(0, |(_, speed)| (*speed).into())
}

/// The codes of the rates up to `speed`, from slow to fast.
pub fn rates_up_to(speed: u16) -> impl DoubleEndedIterator<Item = u64> {
    RATES.iter().filter(move |(_, other)| *other <= speed).map(|(code, _)| (*code).into())
}

/// A port, and the LID of it that was asked for if one was.
#[derive(Clone, Copy)]
struct End<'a>(&'a Entry, Option<Lid>);

impl End<'_> {
    fn lids(self) -> Vec<Lid> {
        self.1.map_or_else(|| self.0.lids().collect(), |lid| vec![lid])
    }
}

fn ends<'a>(
    subnet: &Subnet,
    view: &'a View<'_>,
    gid: Option<Gid>,
    lid: Option<u64>,
) -> Result<Vec<End<'a>>, Refusal> {
    let named = gid.map(|gid| view.by_gid(subnet, gid).ok_or(Refusal::InvalidGid)).transpose()?;
    Ok(match (named, lid) {
        (_, Some(lid)) => {
            let found = view
                .by_lid(subnet, lid)
                .filter(|entry| named.is_none_or(|named| named.port == entry.port));
            found.map(|entry| End(entry, Some(Lid(lid as u16)))).into_iter().collect()
        }
        (Some(entry), None) => vec![End(entry, None)],
        (None, None) => view.ports(subnet).map(|entry| End(entry, None)).collect(),
    })
}

struct Wish<'a> {
    /// What is copied from the query into each record.
    echoed: Given<'a>,
    pkey: Option<Pkey>,
    service_level: u8,
    mtu: Bound,
    rate: Bound,
    life: Bound,
}

pub fn search(
    subnet: &Subnet,
    view: &View<'_>,
    groups: &Groups,
    query: Query<'_>,
) -> Result<Table, Refusal> {
    let mut given = query.given(FIELDS);
    let mut table = Table::new(LEN);
    let sources = ends(subnet, view, given.take_gid(SOURCE_GID), given.take(SOURCE_LID))?;
    let (gid, lid) = (given.take_gid(DESTINATION_GID), given.take(DESTINATION_LID));
    let most = given.take(PATHS).filter(|&paths| paths > 0).unwrap_or(u64::MAX);
    // Every path is reversible, and none has a preference.
    [REVERSIBLE, PREFERENCE, RESERVED_1, RESERVED_2]
        .into_iter()
        .for_each(|field| _ = given.waive(field));
    let wish = Wish {
        pkey: given.take(PKEY).map(|pkey| Pkey(pkey as u16)),
        service_level: given.take(SL).unwrap_or(0) as u8,
        mtu: given.take_bound(MTU_SELECTOR, MTU),
        rate: given.take_bound(RATE_SELECTOR, RATE),
        life: given.take_bound(LIFE_SELECTOR, LIFE),
        echoed: given,
    };
    if let Some(gid) = gid.filter(|gid| gid.is_multicast()) {
        let group = groups.record(gid).ok_or(Refusal::InvalidGid)?;
        sources
            .iter()
            .try_for_each(|source| table.offer(&wish.echoed, &to_group(subnet, source.0, group)))?;
        return Ok(table);
    }

    let destinations = ends(subnet, view, gid, lid)?;
    table.has_room_for(sources.len() * destinations.len())?;
    for (&from, &to) in
        sources.iter().flat_map(|from| destinations.iter().map(move |to| (from, to)))
    {
        // With several LIDs at either end, each is in some path.
        let (ours, theirs) = (from.lids(), to.lids());
        let pairs = (0..ours.len().max(theirs.len()))
            .map(|index| [ours[index % ours.len()], theirs[index % theirs.len()]]);
        let paths = pairs.filter_map(|lids| between(subnet, [from.0, to.0], lids, &wish));
        paths
            .take(if query.is_single { 1 } else { most as usize })
            .try_for_each(|path| table.offer(&wish.echoed, &path))?;
    }
    Ok(table)
}

fn between(
    subnet: &Subnet,
    [from, to]: [&Entry; 2],
    lids: [Lid; 2],
    wish: &Wish<'_>,
) -> Option<[u8; LEN]> {
    let load = Load::probe(wish.service_level);
    let traces = [subnet.trace(from.port, lids[1], load), subnet.trace(to.port, lids[0], load)];
    traces.iter().try_for_each(|trace| trace.end.ok().map(drop))?;
    let ports = || traces.iter().flat_map(|trace| &trace.exits).map(|&exit| &subnet[exit]);
    let mtu = ports().map(|port| port.mtu()).min().unwrap_or(PORT_MTU);
    let speed = ports()
        .map(|port| port.rate().half_gigabits())
        .min()
        .unwrap_or(subnet[from.port].rate().half_gigabits());
    let life = if from.port == to.port { 0 } else { SUBNET_TIMEOUT };

    let is_wanted =
        |ours: &&Pkey| wish.pkey.is_none_or(|wanted| wanted.as_full() == ours.as_full());
    let is_shared =
        |ours: &&Pkey| subnet[to.port].pkeys().iter().any(|theirs| theirs.admits(**ours));
    let pkey = subnet[from.port].pkeys().iter().filter(is_wanted).find(is_shared)?;
    let values = [
        (SOURCE_LID, lids[0].0.into()),
        (DESTINATION_LID, lids[1].0.into()),
        (REVERSIBLE, 1),
        (PKEY, wish.pkey.unwrap_or(*pkey).0.into()),
        (SL, wish.service_level.into()),
        (MTU_SELECTOR, EXACTLY),
        (MTU, wish.mtu.best(1..=mtu as u64, |code| code)?),
        (RATE_SELECTOR, EXACTLY),
        (RATE, wish.rate.best(rates_up_to(speed), speed_of)?),
        (LIFE_SELECTOR, EXACTLY),
        (LIFE, wish.life.best([life.into()].into_iter(), |code| code)?),
    ];
    let gids = [from, to].map(|entry| subnet[entry.port].gid().0);
    let mut path = record(&values, &[(SOURCE_GID, &gids[0]), (DESTINATION_GID, &gids[1])]);
    wish.echoed.copy_to(&mut path);
    Some(path)
}

fn to_group(subnet: &Subnet, from: &Entry, group: &[u8]) -> [u8; LEN] {
    use member_record as member;
    let shared = [
        (DESTINATION_LID, member::LID),
        (FLOW_LABEL, member::FLOW_LABEL),
        (HOP_LIMIT, member::HOP_LIMIT),
        (TRAFFIC_CLASS, member::TRAFFIC_CLASS),
        (PKEY, member::PKEY),
        (SL, member::SL),
        (MTU_SELECTOR, member::MTU_SELECTOR),
        (MTU, member::MTU),
        (RATE_SELECTOR, member::RATE_SELECTOR),
        (RATE, member::RATE),
        (LIFE_SELECTOR, member::LIFE_SELECTOR),
        (LIFE, member::LIFE),
    ];
    let gids = [
        (SOURCE_GID, &subnet[from.port].gid().0[..]),
        (DESTINATION_GID, member::GROUP.bytes(group)),
    ];
    let mut path = record(&shared.map(|(ours, theirs)| (ours, theirs.get(group))), &gids);
    SOURCE_LID.set(&mut path, from.lid.0);
    path
}
