//! Names for the values in a datagram's header. They are those that programs print on real adapters.

use std::ffi::{CStr, c_char};

use softib_wire::mad::class;

type Names = &'static [(u16, &'static CStr)];

#[rustfmt::skip]
const CLASSES: Names = &[
    (0x01, c"Subn"), (0x03, c"SubnAdm"), (0x04, c"Perf"), (0x05, c"BM"), (0x06, c"DevMgt"),
    (0x07, c"ComMgt"), (0x08, c"SNMP"), (0x10, c"DevAdm"), (0x11, c"BootMgt"), (0x12, c"BIS"),
    (0x21, c"CongestionManagment"), (0x81, c"Subn"),
];

#[rustfmt::skip]
const METHODS: Names = &[
    (0x01, c"Get"), (0x02, c"Set"), (0x03, c"Send"), (0x05, c"Trap"), (0x06, c"Report"),
    (0x07, c"TrapRepress"), (0x81, c"GetResp"), (0x86, c"ReportResp"),
];

#[rustfmt::skip]
const ADMINISTRATION_METHODS: Names = &[
    (0x12, c"GetTable"), (0x13, c"GetTraceTable"), (0x14, c"GetMulti"), (0x15, c"Delete"),
    (0x92, c"GetTableResp"), (0x94, c"GetMultiResp"), (0x95, c"DeleteResp"),
];

#[rustfmt::skip]
const ATTRIBUTES: Names = &[
    (0x01, c"Class Port Info"), (0x02, c"Notice"), (0x03, c"Inform Info"),
];

#[rustfmt::skip]
const SUBNET_ATTRIBUTES: Names = &[
    (0x10, c"NodeDescription"), (0x11, c"NodeInfo"), (0x12, c"SwitchInfo"), (0x14, c"GUIDInfo"),
    (0x15, c"PortInfo"), (0x16, c"P_KeyTable"), (0x17, c"SLtoVLMappingTable"),
    (0x18, c"VLArbitrationTable"), (0x19, c"LinearForwardingTable"),
    (0x1a, c"RandomForwardingTable"), (0x1b, c"MulticastForwardingTable"),
    (0x1c, c"LinkSpeedWidthPairsTable"), (0x1d, c"VendorSpecificMadsTable"),
    (0x1e, c"HierarchyInfo"), (0x20, c"SMInfo"), (0x30, c"VendorDiag"), (0x31, c"LedInfo"),
    (0x32, c"CableInfo"), (0x33, c"PortInfoExtended"),
];

#[rustfmt::skip]
const ADMINISTRATION_ATTRIBUTES: Names = &[
    (0x11, c"NodeRecord"), (0x12, c"PortInfoRecord"), (0x13, c"SLtoVLMappingTableRecord"),
    (0x14, c"SwitchInfoRecord"), (0x15, c"LinearForwardingTableRecord"),
    (0x16, c"RandomForwardingTableRecord"), (0x17, c"MulticastForwardingTableRecord"),
    (0x18, c"SMInfoRecord"), (0x19, c"LinkSpeedWidthPairsTableRecord"), (0x20, c"LinkRecord"),
    (0x30, c"GuidInfoRecord"), (0x31, c"ServiceRecord"), (0x33, c"P_KeyTableRecord"),
    (0x35, c"PathRecord"), (0x36, c"VLArbitrationTableRecord"), (0x38, c"MCMemberRecord"),
    (0x39, c"TraceRecord"), (0x3a, c"MultiPathRecord"), (0x3b, c"ServiceAssociationRecord"),
    (0x3c, c"HierarchyInfoRecord"), (0x3d, c"CableInfoRecord"), (0x3e, c"PortInfoExtendedRecord"),
    (0xf3, c"InformInfoRecord"),
];

#[rustfmt::skip]
const CONNECTION_ATTRIBUTES: Names = &[
    (0x10, c"ConnectRequest"), (0x11, c"MsgRcptAck"), (0x12, c"ConnectReject"),
    (0x13, c"ConnectReply"), (0x14, c"ReadyToUse"), (0x15, c"DisconnectRequest"),
    (0x16, c"DisconnectReply"), (0x17, c"ServiceIDResReq"), (0x18, c"ServiceIDResReqResp"),
    (0x19, c"LoadAlternatePath"), (0x1a, c"AlternatePathResponse"), (0x1b, c"SuggestAlternatePath"),
    (0x1c, c"SuggestPathResponse"),
];

#[rustfmt::skip]
const STATUSES: Names = &[
    (0x04, c"Bad Version"), (0x08, c"Method not supported"),
    (0x0c, c"Method/Attribute combo not supported"), (0x1c, c"Invalid attribute/modifier field"),
];

#[rustfmt::skip]
const ADMINISTRATION_STATUSES: Names = &[
    (0x00, c"Success"), (0x01, c"No Resources"), (0x02, c"Request Invalid"), (0x03, c"No Records"),
    (0x04, c"Too Many Records"), (0x05, c"Invalid GID"), (0x06, c"Insufficient Components"),
    (0x07, c"Request Denied"), (0x08, c"Priority Suggested"),
];

const UNKNOWN: &CStr = c"<unknown>";

fn name(tables: &[Names], value: impl Into<u16> + Copy, otherwise: &'static CStr) -> *const c_char {
    let mut rows = tables.iter().copied().flatten();
    rows.find(|(known, _)| *known == value.into()).map_or(otherwise, |(_, name)| name).as_ptr()
}

entry! {
    data fn umad_class_str(class: u8) -> *const c_char {
        let range = match class {
            0x09..=0x0f | 0x30..=0x4f => c"Vendor",
            0x10..=0x2f => c"Application",
            _ => UNKNOWN,
        };
        Ok(name(&[CLASSES], class, range))
    }

    data fn umad_method_str(class: u8, method: u8) -> *const c_char {
        Ok(name(&[METHODS, if class == class::ADMINISTRATION { ADMINISTRATION_METHODS } else { &[] }], method, UNKNOWN))
    }

    data fn umad_attribute_str(class: u8, attribute: u16) -> *const c_char {
        let own = match class {
            class::SUBNET | class::DIRECTED => SUBNET_ATTRIBUTES,
            class::ADMINISTRATION => ADMINISTRATION_ATTRIBUTES,
            class::CONNECTION => CONNECTION_ATTRIBUTES,
            _ => &[],
        };
        Ok(name(&[own, ATTRIBUTES], u16::from_be(attribute), UNKNOWN))
    }

    data fn umad_common_mad_status_str(status: u16) -> *const c_char {
        Ok(match u16::from_be(status) {
            status if status & 1 != 0 => c"Busy".as_ptr(),
            status if status & 2 != 0 => c"Redirection required".as_ptr(),
            status => name(&[STATUSES], status & 0x1c, c"Success"),
        })
    }

    data fn umad_sa_mad_status_str(status: u16) -> *const c_char {
        Ok(name(&[ADMINISTRATION_STATUSES], u16::from_be(status) >> 8, c"Undefined Error"))
    }
}
