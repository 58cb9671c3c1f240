//! Decodes the commands that concern adapters, and encodes their replies.

use std::task::Poll;

use softib_device::protocol::*;
use softib_device::{Errno, Error, Result};

use super::Adapters;
use super::registry::Kind;
use crate::subnet::{Port, PortId};

const DEVICES_IN_A_REPLY: usize = 512;

fn decode<C: Command>(request: &Message) -> Result<C> {
    if request.trailer.is_empty() || C::CODE == Register::CODE {
        return request.core(C::NAME);
    }
    Err(Error::invalid(format!("{} takes no trailer", C::NAME)))
}

fn done() -> Message {
    Message::reply(&())
}

fn with_tickets(tickets: Vec<u32>) -> Message {
    done().with_trailer(&tickets)
}

fn entry<T: Copy>(table: &[T], index: u64, name: &str) -> Result<T> {
    let found = usize::try_from(index).ok().and_then(|index| table.get(index));
    found.copied().ok_or_else(|| Error::invalid(format!("there is no {name} at index {index}")))
}

impl Adapters {
    fn queried_port(&self, query: QueryPort) -> Result<&Port> {
        self.subnet.require_port(PortId {
            node: self.subnet.find_adapter(query.device)?,
            number: query.port,
        })
    }

    /// Carries out a command of the attached process `caller`. One that is pending has to wait
    /// for a poster, and is to be tried again from the start.
    pub fn execute(&mut self, caller: Handle, request: &Message) -> Result<Poll<Message>> {
        if !self.processes.get(&caller).is_some_and(|process| process.alive) {
            return Err(Error::new(Errno::NOTCONN, "the process is not attached"));
        }
        let reply = match request.code {
            ListDevices::CODE => {
                let rest =
                    self.subnet.adapters().skip(decode::<ListDevices>(request)?.first as usize);
                done().with_trailer(
                    &rest.take(DEVICES_IN_A_REPLY).map(|(_, info)| info).collect::<Vec<_>>(),
                )
            }
            QueryPort::CODE => {
                Message::reply(&self.subnet.port_info(self.queried_port(decode(request)?)?))
            }
            QueryGid::CODE => {
                let QueryGid { port, index } = decode(request)?;
                Message::reply(&entry(&[self.queried_port(port)?.gid], index, "GID")?)
            }
            QueryPkey::CODE => {
                let QueryPkey { port, index } = decode(request)?;
                Message::reply(&entry(&self.queried_port(port)?.pkeys, index, "P_Key")?)
            }
            OpenContext::CODE => self.open_context(caller, decode(request)?)?,
            CloseContext::CODE => {
                let home = self.home_in(caller, decode::<CloseContext>(request)?.context)?;
                return Ok(self.close_context(caller, home.context).map(|()| done()));
            }
            RefillEvents::CODE => {
                if let Some(sink) = self.sink(decode::<RefillEvents>(request)?.context, caller) {
                    sink.refill();
                }
                done()
            }
            CreateDomain::CODE => {
                let home = self.home_in(caller, decode::<CreateDomain>(request)?.context)?;
                Message::reply(&self.registry.insert(Kind::Domain, home, &[])?)
            }
            Register::CODE => Message::reply(&self.register(
                caller,
                decode(request)?,
                request.trailer(Register::NAME)?,
            )?),
            Revoke::CODE => {
                let Revoke { region } = decode(request)?;
                self.home_of(caller, region, Kind::Region)?;
                return Ok(self.revoke(region).map(|()| done()));
            }
            CreateChannel::CODE => self
                .create_channel(self.home_in(caller, decode::<CreateChannel>(request)?.context)?)?,
            CreateCompletionQueue::CODE => {
                Message::reply(&self.create_completion_queue(caller, decode(request)?)?)
            }
            CreateSharedReceiveQueue::CODE => {
                Message::reply(&self.create_shared_receive_queue(caller, decode(request)?)?)
            }
            CreateQueuePair::CODE => {
                Message::reply(&self.create_queue_pair(caller, decode(request)?)?)
            }
            ModifyQueuePair::CODE => {
                return Ok(self.modify_queue_pair(caller, decode(request)?)?.map(with_tickets));
            }
            QueryQueuePair::CODE => Message::reply(
                &self.query_queue_pair(caller, decode::<QueryQueuePair>(request)?.queue_pair)?,
            ),
            OpenLink::CODE => self.open_link(caller, decode(request)?)?,
            Destroy::CODE => {
                let Destroy { object } = decode(request)?;
                let gone = || Error::new(Errno::NOENT, "the object does not exist");
                let kind = self.registry.get(object).ok_or_else(gone)?.kind;
                self.home_of(caller, object, kind)?;
                self.registry.check_unused(object)?;
                return Ok(self.destroy(object, kind).map(with_tickets));
            }
            code => return Err(Error::new(Errno::NOSYS, format!("there is no command {code}"))),
        };
        Ok(Poll::Ready(reply))
    }
}
