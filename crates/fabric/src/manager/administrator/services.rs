//! Service records, by which a port says what it offers.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use softib_wire::mad::sa::service_record::*;
use softib_wire::mad::{Field, Refusal};

use super::table::{Given, Query, Table};

const MAX_SERVICES: usize = 1 << 16;
const FOR_EVER: u64 = u32::MAX as u64;

/// The service's id, its port and its partition.
type Identity = [u8; PKEY.range().end];

struct Service {
    record: [u8; LEN],
    expiry: Option<Instant>,
}

impl Service {
    fn is_live(&self, now: Instant) -> bool {
        self.expiry.is_none_or(|expiry| now < expiry)
    }

    /// Without its key, and with what is left of its lease.
    fn shown(&self, now: Instant) -> [u8; LEN] {
        let mut record = self.record;
        KEY.fill(&mut record, &[]);
        let left = |expiry: Instant| (expiry - now).as_millis().div_ceil(1000) as u64;
        LEASE.set(&mut record, self.expiry.map_or(FOR_EVER, left));
        record
    }
}

#[derive(Default)]
pub struct Services(BTreeMap<Identity, Service>);

fn given(query: Query<'_>) -> Given<'_> {
    // The data is four runs of 128 bits, each in values twice as wide as the one before.
    let data = (0..4).flat_map(|run| {
        (0..16 >> run).map(move |index| Field::new(128 * run + index * (8 << run), 8 << run))
    });
    let fields: Vec<_> = FIELDS[..FIELDS.len() - 1]
        .iter()
        .copied()
        .chain(data.map(|field| field.within(DATA)))
        .collect();
    query.given(&fields)
}

impl Services {
    /// The record that is given, if whoever gives it may change the one that is there.
    fn claim(&self, query: Query<'_>, now: Instant) -> Result<(Identity, [u8; LEN]), Refusal> {
        let (given, mut record) = (given(query), [0; LEN]);
        given.has_all(&[SERVICE, GID, PKEY])?;
        LEASE.set(&mut record, FOR_EVER);
        given.copy_to(&mut record);
        let identity = std::array::from_fn(|index| record[index]);
        match self.0.get(&identity) {
            Some(other) if other.is_live(now) && !KEY.is_equal(&other.record, &record) => {
                Err(Refusal::InvalidRequest)
            }
            _ => Ok((identity, record)),
        }
    }

    pub fn set(&mut self, query: Query<'_>, now: Instant) -> Result<Table, Refusal> {
        let (identity, record) = self.claim(query, now)?;
        if self.0.len() == MAX_SERVICES {
            self.0.retain(|other, service| service.is_live(now) && *other != identity);
        }
        if self.0.len() == MAX_SERVICES {
            return Err(Refusal::NoResources);
        }
        let lease = Some(LEASE.get(&record)).filter(|&lease| lease != FOR_EVER);
        let service =
            Service { record, expiry: lease.map(|lease| now + Duration::from_secs(lease)) };
        let answer = Table::of(&service.shown(now));
        self.0.insert(identity, service);
        Ok(answer)
    }

    pub fn delete(&mut self, query: Query<'_>, now: Instant) -> Result<Table, Refusal> {
        let (identity, _) = self.claim(query, now)?;
        let service = self.0.remove(&identity).filter(|service| service.is_live(now));
        Ok(Table::of(&service.ok_or(Refusal::NoRecords)?.shown(now)))
    }

    pub fn search(&mut self, query: Query<'_>, now: Instant) -> Result<Table, Refusal> {
        self.0.retain(|_, service| service.is_live(now));
        let (mut given, mut table) = (given(query), Table::new(LEN));
        given.waive(KEY);
        self.0.values().try_for_each(|service| table.offer(&given, &service.shown(now)))?;
        Ok(table)
    }
}
