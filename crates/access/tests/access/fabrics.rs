//! Private fabrics, and their ports.

use std::io::ErrorKind as IoKind;
use std::thread;

use softib_access::management::{Mad, Query};
use softib_access::*;

use crate::support::*;

#[test]
fn a_topology_is_a_preset_a_file_or_text() {
    let tree = PrivateFabric::builder().topology("fat-tree:20").start().unwrap();
    assert_eq!(tree.devices().unwrap().len(), 20);

    let (text, file) = ("[[adapter]]\nhost = 'solo'\nname = 'mlx5_0'", tree.folder().join("solo"));
    let text = format!("[[switch]]\nname = 's'\n{text}\nlinks = ['s']");
    std::fs::write(&file, &text).unwrap();
    for builder in
        [PrivateFabric::builder().topology(file), PrivateFabric::builder().topology_text(text)]
    {
        assert_eq!(builder.start().unwrap().devices().unwrap()[0].name(), "mlx5_0");
    }

    let error = PrivateFabric::builder().topology("fat-tree:many").start().unwrap_err();
    assert!(error.kind() == IoKind::InvalidInput && error.to_string().contains("many"), "{error}");
}

#[test]
fn a_host_sees_its_own_adapters_and_reaches_others_by_their_addresses() {
    let fabric = PrivateFabric::builder().topology("fat-tree:20").start().unwrap();
    let [client, server] = ["host2", "host17"].map(|name| fabric.host(name).unwrap());
    let [port] = ports(&server);
    assert_eq!(port.device().name(), "softib17");
    assert!(fabric.host("host20").unwrap_err().to_string().contains("host20"));

    let listener = server.listen("0.0.0.0:4000").unwrap();
    refused(client.connect("127.0.0.1:4000"), ErrorKind::Refused, "nothing is listening");
    let accepting = thread::spawn(move || listener.accept().unwrap());
    let peer = client.connect((fabric.address(&port).unwrap(), 4000)).unwrap();
    let adapters = [peer, accepting.join().unwrap()].map(|peer| peer.domain.adapter().device());
    assert_eq!([adapters[0].name(), adapters[1].name()], ["softib2", "softib17"]);
}

#[test]
fn fabrics_that_run_at_once_share_nothing_and_leave_nothing() {
    let fabrics = [fabric(), fabric()];
    let _listeners = fabrics.each_ref().map(|fabric| fabric.listen("127.0.0.1:4000").unwrap());
    let [first, second] = connected(&fabrics[0]);
    let [foreign, _] = connected(&fabrics[1]);
    let memory = first.adapter.allocate_memory(8).unwrap();
    second.domain.register(&memory, RemoteAccess::ALL, None).unwrap();
    invalid(foreign.domain.register(&memory, RemoteAccess::ALL, None), "another adapter or fabric");

    let folder = fabrics[0].folder().to_owned();
    drop(fabrics);
    assert!(!folder.exists());
}

#[test]
fn without_a_manager_a_port_waits_until_it_is_given_a_lid_and_brought_up() {
    let fabric = PrivateFabric::builder().without_subnet_manager().start().unwrap();
    let [port, _] = ports(&fabric);
    let seen = || port.info().map(|info| (info.state, info.lid)).unwrap();
    assert_eq!(seen(), (PortState::Init, 0));
    refused(port.ask(&Query::all_services()), ErrorKind::Unavailable, "softib0:1");

    set_port_info(&port, |info| (info[17], info[32]) = (9, info[32] | 3));
    assert_eq!(seen(), (PortState::Armed, 9));
}

#[test]
fn the_adapter_answers_a_local_datagram() {
    let fabric = fabric();
    let [_, port] = ports(&fabric);
    let mut node_info = Mad::request(1, 1, 1, 0x11, 0);
    let answer = port.local_mad(&node_info).unwrap();
    assert_eq!((answer.method(), answer.attribute(), answer.status()), (0x81, 0x11, 0));
    assert_eq!(answer[SMP_DATA + 12..][..8], port.device().guid().to_be_bytes());
    assert_eq!(port.device().vendor_and_part().0.to_be_bytes()[1..], answer[SMP_DATA + 37..][..3]);

    let counters = port.local_mad(&Mad::request(4, 1, 1, 0x01, 0)).unwrap();
    assert_eq!((counters.class(), counters.status()), (4, 0));
    node_info[7] = 1;
    invalid(port.local_mad(&node_info), "no hops");
}

#[test]
fn an_update_changes_only_what_it_names() {
    const VENDOR_CLASSES: u32 = 1 << 20;
    let fabric = fabric();
    let [mut near, mut far] = ends(&fabric, &for_datagrams());
    let ([_, port], mut vector) = (ports(&fabric), near.vector_to(&far));
    let mut wrong = vector.destination();
    wrong.qkey += 1;
    vector.set_destination(wrong).unwrap();
    far.receive(0, 64);
    near.run(Request::send(&[]).to(&vector)).outcome.unwrap();
    eventually("the port counts it", || port.info().unwrap().qkey_violations == 1);

    let seen = |update| {
        port.update(&update).unwrap();
        port.info().map(|info| (info.capabilities & VENDOR_CLASSES, info.qkey_violations)).unwrap()
    };
    let update = PortUpdate::default;
    assert_eq!(seen(update().set_capabilities(VENDOR_CLASSES)), (VENDOR_CLASSES, 1));
    assert_eq!(seen(update().reset_pkey_violations(true)), (VENDOR_CLASSES, 1));
    assert_eq!(seen(update().reset_qkey_violations(true)), (VENDOR_CLASSES, 0));
    assert_eq!(seen(update().clear_capabilities(VENDOR_CLASSES)), (0, 0));
    invalid(port.update(&update().set_capabilities(1 << 5)), "");
}
