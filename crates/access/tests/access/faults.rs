//! Faults injected from Rust. The effect of each kind is tested through the command line.

use std::io;

use softib_access::*;
use softib_testing::Fault;

use crate::support::*;

/// Sends a message, and returns how that ended. If it arrives, it must be whole.
fn send([near, far]: &mut [End; 2], len: usize) -> Result<(), RequestError> {
    far.receive(0, len);
    near.run(Request::send(near.buffer(&pattern(len)))).outcome?;
    assert_eq!(far.completions.soon().into_buffer().unwrap()[..], pattern(len));
    Ok(())
}

#[test]
fn a_link_that_is_down_fails_requests_until_its_fault_is_cleared() {
    let fabric = fabric();
    let mut ends = connected(&fabric);
    assert_eq!(send(&mut ends, 8), Ok(()));
    let pulled = fabric.faults().inject(Fault::link_down("softib1:1")).unwrap();
    assert_eq!(send(&mut ends, 8), Err(RequestError::RetryExceeded));
    fabric.faults().clear(pulled).unwrap();
    assert_eq!(fabric.faults().hits(pulled).unwrap(), None);
    assert_eq!(send(&mut connected(&fabric), 8), Ok(()));
}

#[test]
fn duplicates_are_counted_and_change_no_message() {
    let fabric = fabric();
    let mut ends = connected(&fabric);
    let doubling = fabric.faults().inject(Fault::duplicate("softib0", 1.0)).unwrap();
    assert_eq!(send(&mut ends, 40_000), Ok(()));
    assert!(fabric.faults().hits(doubling).unwrap() >= Some(10));
    assert!(ends[1].completions.poll().unwrap().is_none());
}

#[test]
fn a_file_fails_the_call_that_it_names_and_no_other() {
    let fabric = fabric();
    let file = fabric.folder().join("faults.toml");
    let text = "[[fault]]\nkind = 'fail-call'\nverb = 'ibv_alloc_pd'\nerrno = 'ENOMEM'\nnth = 2";
    std::fs::write(&file, text).unwrap();
    assert_eq!(fabric.faults().load(&file).unwrap().len(), 1);
    let adapter = fabric.devices().unwrap()[0].open().unwrap();
    let kinds = [(); 3].map(|()| adapter.create_domain().err().map(|error| error.kind()));
    assert_eq!(kinds, [None, Some(ErrorKind::Exhausted), None]);
}

#[test]
fn a_wrong_name_gets_the_valid_ones() {
    let error = fabric().faults().inject(Fault::link_down("softib7:1")).unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::InvalidInput);
    assert!(error.to_string().contains("softib0"), "{error}");
}

#[test]
fn all_faults_can_be_cleared_at_once() {
    let fabric = fabric();
    let ids = ["softib0", "softib1"].map(|port| fabric.faults().inject(Fault::loss(port, 1.0)));
    fabric.faults().clear_all().unwrap();
    assert_eq!(ids.map(|id| fabric.faults().hits(id.unwrap()).unwrap()), [None; 2]);
    assert_eq!(send(&mut connected(&fabric), 8), Ok(()));
}
