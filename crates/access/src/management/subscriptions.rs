//! Subscribing to the notices of the subnet administrator (SA), or of another class's manager.

use std::net::Ipv6Addr;
use std::ops::RangeInclusive;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use softib_provider::lock;
use softib_wire::Qpn;
use softib_wire::mad::{class, header, inform_info, method, notice};

use super::records::{Decode, Value};
use super::registrations::{Farewell, Remembered, remember};
use super::{Answer, Mad, MadEvent, MadService, MadTarget, Notice, Query};
use crate::error::require;
use crate::source::{Hub, Sealed};
use crate::tree::Owned;
use crate::{Error, ErrorKind, Port, Result, Source};

options! {
    /// Selects the notices that a [`Subscription`] receives.
    NoticeFilter {
        /// Selects only notices with this trap number.
        trap: Option<u16> = None,
        /// Selects only notices about the port or group with this GID.
        gid: Option<Ipv6Addr> = None,
        /// Selects only notices about these LIDs.
        lids: Option<RangeInclusive<u16>> = None,
    }
}

impl NoticeFilter {
    fn inform_info(&self, subscribe: bool) -> [u8; inform_info::LEN] {
        use inform_info::*;
        const RESPONSE_IN_A_SECOND: u8 = 18;
        // A field of all ones matches any value.
        let mut info = [0; LEN];
        let lids = self.lids.clone().map_or((u16::MAX, 0), |lids| lids.into_inner());
        let values: [(_, &dyn Value); 10] = [
            (GID, &self.gid.unwrap_or(Ipv6Addr::UNSPECIFIED)),
            (FIRST_LID, &lids.0),
            (LAST_LID, &lids.1),
            (GENERIC, &true),
            (SUBSCRIBE, &subscribe),
            (KIND, &u16::MAX),
            (TRAP, &self.trap.unwrap_or(u16::MAX)),
            (QPN, &Qpn::GENERAL.get()),
            (RESPONSE_TIME, &RESPONSE_IN_A_SECOND),
            (PRODUCER, &u32::MAX),
        ];
        values.into_iter().for_each(|(field, value)| value.write(field, &mut info));
        info
    }
}

options! {
    /// The manager of a management class. One that has registered a service can be found by
    /// [`Query::services_named`], and the way to it by [`Query::paths_by_gid`].
    ClassManager {
        /// The management class, such as 4 for performance or 6 for device management.
        class: u8 = 0,
        /// The version of the class.
        version: u8 = 1,
        /// Where the manager is. Without a timeout, each request waits a second and is sent up to four times.
        target: MadTarget = MadTarget::default(),
    }
}

/// Where the attribute starts in a MAD of this class.
fn data_offset(class: u8) -> usize {
    const BASEBOARD: u8 = 5;
    const SNMP: u8 = 8;
    match class {
        class::PERFORMANCE | BASEBOARD | SNMP => 64,
        _ => class::rmpp_header_len(class).unwrap_or(header::LEN),
    }
}

/// A port's subscription to notices from the subnet administrator, or from another class's manager.
/// Dropping it unsubscribes.
#[doc(alias = "ib_unsubscribe", alias = "InformInfo")]
pub struct Subscription {
    remembered: Owned<Remembered>,
    service: MadService,
    port: Port,
    /// `None` stands for the SA, wherever that is at the time.
    manager: Option<ClassManager>,
}

impl Port {
    fn subscription(
        &self,
        service: MadService,
        manager: Option<ClassManager>,
        filter: &NoticeFilter,
    ) -> Result<Subscription> {
        let subscription = Subscription {
            remembered: remember(self, None)?,
            service,
            port: self.clone(),
            manager,
        };
        subscription.add(filter).map(|()| subscription)
    }

    /// Subscribes to notices from the SA.
    ///
    /// All of a port's reports go to one receiver, so this fails with [`ErrorKind::Busy`] while the
    /// port has another subscription. [Add](Subscription::add) to that one instead.
    #[doc(alias = "ib_subscribe")]
    pub fn subscribe(&self, filter: &NoticeFilter) -> Result<Subscription> {
        self.subscription(self.administration_client(&[method::REPORT])?, None, filter)
    }

    /// Like [`Port::subscribe`], at the manager of any class. A port can have one subscription for each class.
    pub fn subscribe_at(
        &self,
        manager: &ClassManager,
        filter: &NoticeFilter,
    ) -> Result<Subscription> {
        require!(
            !class::is_subnet(manager.class),
            "the SA takes the subscriptions of subnet management"
        );
        let mut manager = manager.clone();
        if manager.target.timeout.is_none() {
            manager.target = manager.target.timeout(Some(Duration::from_secs(1))).retries(3);
        }
        let service = self.client(manager.class, manager.version, &[method::REPORT])?;
        self.subscription(service, Some(manager), filter)
    }
}

impl Subscription {
    fn request(&self, info: &[u8]) -> Result<(Mad, MadTarget)> {
        let Some(ClassManager { class, version, target }) = self.manager else {
            return Query::<Vec<u8>>::custom(method::SET, inform_info::ID, 0, 0, info)
                .addressed(&self.port);
        };
        let mut request = Mad::request(class, version, method::SET, inform_info::ID, 0);
        request[data_offset(class)..][..info.len()].copy_from_slice(info);
        Ok((request, target))
    }

    /// Also subscribes to the notices that `filter` selects.
    pub fn add(&self, filter: &NoticeFilter) -> Result<()> {
        let (request, target) = self.request(&filter.inform_info(false))?;
        let farewell = Farewell::to(&self.port, request, &target)?;
        let (request, target) = self.request(&filter.inform_info(true))?;
        // Another thread may be taking the subscription's own events.
        let answer =
            self.port.client(request.class(), request[2], &[])?.exchange(request, &target)?;
        match (&self.manager, answer.status()) {
            (None, _) => drop(Answer::<Vec<u8>>::of(answer).into_records()?),
            (Some(_), 0) => {}
            (Some(_), status) => {
                let reason = format!("the class manager refused, with status {status:#x}");
                return Err(Error::of(ErrorKind::Refused, reason));
            }
        }
        self.remembered.with(|Remembered(farewells)| {
            lock(farewells).push(farewell);
            Ok(())
        })
    }
}

impl Sealed for Subscription {
    fn hub(&self) -> &Hub {
        self.service.hub()
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.service.descriptor()
    }
}

impl Source for Subscription {
    type Item = Notice;

    fn poll(&self) -> Result<Option<Notice>> {
        while let Some(event) = self.service.poll()? {
            let MadEvent::Received(mut report, back) = event else { continue };
            let found = report
                .get(data_offset(report.class())..)
                .filter(|_| report.attribute() == notice::ID)
                .map(Notice::decode);
            report.answer(0);
            self.service.send(0, report, &MadTarget { timeout: None, ..back })?;
            if found.is_some() {
                return Ok(found);
            }
        }
        Ok(None)
    }
}

debug_as!(Subscription(this => this.port));
