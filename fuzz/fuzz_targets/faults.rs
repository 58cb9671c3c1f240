//! Any bytes give faults that can be planned and shown, or an error that is one printable line.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let shown = match softib_faults::file::parse(bytes) {
        Ok(faults) => faults
            .iter()
            .inspect(|(_, fault)| assert!(fault.plan().is_ok()))
            .map(|(_, fault)| fault.to_string())
            .collect(),
        Err(error) => error.to_string(),
    };
    assert!(!shown.contains(char::is_control), "{shown:?}");
});
