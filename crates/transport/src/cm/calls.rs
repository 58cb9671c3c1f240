//! What the owner of a connection does. A call that fails changes nothing.

use std::time::Instant;

use softib_wire::mad::MAD_LEN;
use softib_wire::mad::cm::{self, lookup_status, reason, subject};
use softib_wire::{Guid, Service};

use super::messages::{self, Thread, message};
use super::{Connection, Error, Happening, Id, Manager, Path, Patience, State, Terms, Way};

/// A connection request. With UD terms it is a SIDR lookup of the service's QP, which makes no
/// connection.
#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    pub adapter: Guid,
    pub service_id: u64,
    pub path: Path,
    pub alternate: Option<Path>,
    pub terms: Terms,
    pub patience: Patience,
    /// Both ends send a request, and one of them turns passive.
    pub peer_to_peer: bool,
    pub data: &'a [u8],
}

impl Connection {
    /// The terms that this end would have, if it accepted with `wanted`.
    pub fn settle(&self, wanted: Terms) -> Terms {
        let Terms { psn, service, retry_count, .. } = self.ours;
        Terms { psn, service, retry_count, rnr_retry: wanted.rnr_retry.min(7), ..wanted }
    }
}

impl Manager {
    pub fn connect(&mut self, request: Request<'_>, now: Instant) -> Result<Id, Error> {
        let Request { adapter, service_id, path, terms, patience, data, .. } = request;
        let is_lookup = terms.service == Service::Ud;
        let mut first = [0; MAD_LEN];
        let id = self.insert(|id, random| {
            let way = Way { adapter, address: path.address, pkey_index: path.pkey_index };
            let state = if is_lookup { State::LookupSent } else { State::RequestSent };
            let mut new = Connection::new(id, random, state, way, path, service_id);
            new.ours = Terms {
                psn: new.ours.psn,
                retry_count: terms.retry_count.min(7),
                rnr_retry: terms.rnr_retry.min(7),
                ..terms
            };
            new.patience =
                Patience { timeout: patience.timeout.min(31), resends: patience.resends.min(15) };
            (new.alternate, new.is_peer) = (request.alternate, request.peer_to_peer && !is_lookup);
            first = if is_lookup {
                super::lookups::request(&new, data)
            } else {
                messages::request(&new, data)
            }?;
            Ok(new)
        })?;
        if self.connection(id).is_peer {
            self.peers.entry(service_id).or_default().push(id);
        }
        self.ask(id, first, now);
        Ok(id)
    }

    /// Says whether [`Manager::accept`] would succeed, so that the caller can ready its QP first.
    pub fn check_accept(&mut self, id: Id, data: &[u8]) -> Result<(), Error> {
        let connection = self.require(id, &[State::RequestReceived])?;
        messages::reply(connection, &connection.ours, data).map(drop)
    }

    /// Answers a request or a lookup.
    pub fn accept(&mut self, id: Id, terms: Terms, data: &[u8], now: Instant) -> Result<(), Error> {
        let connection = self.require(id, &[State::RequestReceived, State::LookupReceived])?;
        if connection.state == State::LookupReceived {
            return self.answer_lookup(id, lookup_status::FOUND, terms, &[], data, now);
        }
        let ours = connection.settle(terms);
        let reply = messages::reply(connection, &ours, data)?;
        let connection = self.enter(id, State::ReplySent);
        (connection.ours, connection.may_have_carried) = (ours, true);
        self.ask(id, reply, now);
        Ok(())
    }

    /// Says whether [`Manager::establish`] would succeed.
    pub fn check_establish(&mut self, id: Id, data: &[u8]) -> Result<softib_wire::mad::Mad, Error> {
        message(
            cm::ready::ID,
            self.require(id, &[State::ReplyReceived])?.thread(),
            &[],
            &[(cm::ready::DATA, data)],
        )
    }

    /// Answers a REP with an RTU, once the QP is ready.
    pub fn establish(&mut self, id: Id, data: &[u8]) -> Result<(), Error> {
        let ready = self.check_establish(id, data)?;
        self.enter(id, State::Established);
        self.answer(id, ready);
        Ok(())
    }

    /// At the passive end, a packet on the QP establishes the connection as an RTU would.
    pub fn notice_traffic(&mut self, id: Id) -> Result<(), Error> {
        self.require(id, &[State::ReplySent])?;
        self.enter(id, State::Established);
        self.tell(id, Happening::Established, &[], &[]);
        Ok(())
    }

    /// Refuses a request, a reply or a lookup. For a lookup, `reason` is its status if it can be one.
    pub fn reject(
        &mut self,
        id: Id,
        reason: u16,
        details: &[u8],
        data: &[u8],
        now: Instant,
    ) -> Result<(), Error> {
        use State::*;
        let connection =
            self.require(id, &[RequestReceived, ReplyReceived, ReplySent, LookupReceived])?;
        let subject = match connection.state {
            LookupReceived => {
                let status =
                    if (1..=5).contains(&reason) { reason as u8 } else { lookup_status::REJECTED };
                return self.answer_lookup(id, status, Terms::default(), details, data, now);
            }
            RequestReceived => subject::REQUEST,
            ReplyReceived => subject::REPLY,
            _ => subject::OTHER,
        };
        let refusal = messages::reject(connection.thread(), subject, reason, details, data)?;
        self.linger(id, now);
        self.answer(id, refusal);
        Ok(())
    }

    /// Sends an MRA, which asks the peer to wait 4.096 µs times two to the power `timeout` for the
    /// answer to its REQ, REP or LAP. Unless `at_once`, it is sent only when the peer repeats its
    /// message.
    pub fn delay(&mut self, id: Id, timeout: u8, data: &[u8], at_once: bool) -> Result<(), Error> {
        let connection = self.get(id);
        let (subject, thread) = match (connection.state, connection.proposal_to_answer()) {
            (State::RequestReceived, _) => (subject::REQUEST, connection.thread()),
            (State::ReplyReceived, _) => (subject::REPLY, connection.thread()),
            (_, Some(thread)) => (subject::OTHER, thread),
            (state, _) => return Err(Error::State(state)),
        };
        let values =
            [(cm::delay::SUBJECT, subject.into()), (cm::delay::TIMEOUT, timeout.min(31).into())];
        let plea = message(cm::delay::ID, thread, &values, &[(cm::delay::DATA, data)])?;
        match subject {
            subject::OTHER => connection.record_proposal(thread.transaction, Some(plea)),
            _ => connection.answer = Some(Box::new(plea)),
        }
        if at_once {
            self.send(id, plea);
        }
        Ok(())
    }

    /// Presents a request that has not been answered to whoever listens for another service.
    pub fn hand_off(&mut self, id: Id, service_id: u64) -> Result<(), Error> {
        let connection = self.require(id, &[State::RequestReceived, State::LookupReceived])?;
        let adapter = connection.way.adapter;
        let path = connection.path;
        let is_lookup = connection.state == State::LookupReceived;
        let request = connection.request.clone().ok_or(Error::State(connection.state))?;
        let data = if is_lookup { cm::lookup::DATA } else { cm::request::DATA }.bytes(&*request);
        let listener = self
            .listener_for(service_id, adapter, &path, is_lookup, data)
            .ok_or(Error::NoListener)?;
        self.tell(id, Happening::Request { listener: Some(listener) }, data, &[]);
        Ok(())
    }

    /// Says whether [`Manager::disconnect`] has room for `data`, so that the caller can stop its QP
    /// first.
    pub fn check_disconnect(&self, id: Id, data: &[u8]) -> Result<(), Error> {
        let field = match self.connection(id).state {
            State::DisconnectReceived => cm::disconnect_reply::DATA,
            _ => cm::disconnect::DATA,
        };
        messages::check_room(field, data)
    }

    /// Asks to disconnect, or agrees to if the peer has asked.
    pub fn disconnect(&mut self, id: Id, data: &[u8], now: Instant) -> Result<(), Error> {
        let transaction = self.random.draw().into();
        let connection = self.require(id, &[State::Established, State::DisconnectReceived])?;
        if connection.state == State::DisconnectReceived {
            let reply = messages::disconnect_reply(connection.thread(), data)?;
            self.linger(id, now);
            self.answer(id, reply);
            return Ok(());
        }
        let values = [(cm::disconnect::REMOTE_QPN, connection.theirs.qp.get().into())];
        let request = message(
            cm::disconnect::ID,
            Thread { transaction, ..connection.thread() },
            &values,
            &[(cm::disconnect::DATA, data)],
        )?;
        self.enter(id, State::DisconnectSent);
        self.ask(id, request, now);
        Ok(())
    }

    /// Gives up the owner's hold on a connection, and sends the peer whatever that calls for.
    pub fn release(&mut self, id: Id, now: Instant) {
        let connection = self.get(id);
        connection.is_released = true;
        match connection.state {
            State::RequestSent => self.give_up(id, now),
            State::RequestReceived
            | State::ReplySent
            | State::ReplyReceived
            | State::LookupReceived => _ = self.reject(id, reason::CONSUMER, &[], &[], now),
            State::Established | State::DisconnectReceived => _ = self.disconnect(id, &[], now),
            State::LookupSent | State::Closed => self.close(id),
            State::DisconnectSent | State::TimeWait => {}
        }
    }

    /// Closes every connection of these adapters, and sends nothing, now or at its release.
    pub fn forget_all(&mut self, adapters: &[softib_wire::Guid]) {
        let theirs = self.connections.iter().filter(|(_, it)| adapters.contains(&it.way.adapter));
        Vec::from_iter(theirs.map(|(&id, _)| id)).into_iter().for_each(|id| self.close(id));
    }

    /// Releases a request as if it had never come, so that the peer tries again.
    pub fn ignore(&mut self, id: Id) {
        self.get(id).is_released = true;
        self.close(id);
    }
}
