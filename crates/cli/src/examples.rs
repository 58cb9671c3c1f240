//! `softib example`: the guides' programs, which every way of installing softib thus brings along.

use std::io::Write;

use anyhow::Result;
use clap::builder::{PossibleValue, PossibleValuesParser};

use crate::status;

struct Example {
    name: &'static str,
    purpose: &'static str,
    text: &'static str,
}

macro_rules! example {
    ($name:literal, $purpose:literal) => {
        Example {
            name: $name,
            purpose: $purpose,
            text: include_str!(concat!("../examples/", $name)),
        }
    };
}

const EXAMPLES: [Example; 4] = [
    example!("echo.c", "A client and a server on librdmacm, as a test"),
    example!("failover.sh", "A test that takes a link down under a stream"),
    example!("messages.c", "A verbs program with a race, for --strict to find"),
    example!("sum.c", "An MPI job"),
];

pub fn names() -> PossibleValuesParser {
    EXAMPLES.map(|example| PossibleValue::new(example.name).help(example.purpose)).into()
}

pub fn show(name: Option<&str>, out: &mut impl Write) -> Result<()> {
    match EXAMPLES.iter().find(|example| Some(example.name) == name) {
        Some(example) => Ok(out.write_all(example.text.as_bytes())?),
        None => {
            let rows = EXAMPLES.map(|example| [example.name, example.purpose].map(String::from));
            status::table(["EXAMPLE", "WHAT"], rows.into(), out)
        }
    }
}
