//! The values of settings. A unit is never guessed.

use std::time::Duration;

use softib_topology::text::quoted;

type Parsed<T> = Result<T, String>;

const LONGEST: Duration = Duration::from_secs(365 * 24 * 3600);

/// A number in one of `units`, each with its factor. Zero needs none.
fn quantity(text: &str, units: &[(&str, f64)], example: &str) -> Parsed<f64> {
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let factor = units.iter().find(|(name, _)| *name == unit.trim()).map(|(_, factor)| *factor);
    match (number.parse::<f64>(), factor) {
        (Ok(number), Some(factor)) => Ok(number * factor),
        (Ok(0.0), None) if unit.is_empty() => Ok(0.0),
        _ => {
            let names: Vec<_> =
                units.iter().map(|(name, _)| *name).filter(|name| name.is_ascii()).collect();
            Err(format!(
                "expected a number and its unit, such as {example}, not {}; the units are {}",
                quoted(text),
                names.join(", ")
            ))
        }
    }
}

pub fn duration(text: &str) -> Parsed<Duration> {
    // Both the micro sign and the Greek letter are typed.
    let units = [
        ("ns", 1.0),
        ("us", 1e3),
        ("\u{b5}s", 1e3),
        ("\u{3bc}s", 1e3),
        ("ms", 1e6),
        ("s", 1e9),
        ("min", 6e10),
        ("h", 36e11),
    ];
    let time = Duration::from_nanos(quantity(text, &units, "250ms")?.round() as u64);
    if time <= LONGEST { Ok(time) } else { Err(format!("{} is more than a year", quoted(text))) }
}

pub fn bytes(text: &str) -> Parsed<u64> {
    let binary = |power: u32| f64::from(1 << power);
    let units = [
        ("B", 1.0),
        ("KiB", binary(10)),
        ("MiB", binary(20)),
        ("GiB", binary(30)),
        ("kB", 1e3),
        ("MB", 1e6),
        ("GB", 1e9),
    ];
    Ok(quantity(text, &units, "64KiB")?.round() as u64)
}

pub fn bits_per_second(text: &str) -> Parsed<f64> {
    let units = [
        ("bit/s", 1.0),
        ("kbit/s", 1e3),
        ("Mbit/s", 1e6),
        ("Gbit/s", 1e9),
        ("kb/s", 1e3),
        ("Mb/s", 1e6),
        ("Gb/s", 1e9),
        ("kbps", 1e3),
        ("Mbps", 1e6),
        ("Gbps", 1e9),
        ("kB/s", 8e3),
        ("MB/s", 8e6),
        ("GB/s", 8e9),
    ];
    let rate = quantity(text, &units, "100Mbit/s")?;
    if rate >= 1e3 { Ok(rate) } else { Err(format!("{} is below 1kbit/s", quoted(text))) }
}

pub fn probability(text: &str) -> Parsed<f64> {
    let (number, whole) =
        text.strip_suffix('%').map_or((text, 1.0), |percent| (percent.trim(), 100.0));
    let share = number.parse::<f64>().ok().map(|number| number / whole);
    share.filter(|share| (0.0..=1.0).contains(share)).ok_or_else(|| {
        format!(
            "expected a share from 0 to 1 or a percentage, such as 0.05 or 5%, not {}",
            quoted(text)
        )
    })
}

pub fn whole<T: TryFrom<u64>>(text: &str) -> Parsed<T> {
    let (digits, radix) = text.strip_prefix("0x").map_or((text, 10), |digits| (digits, 16));
    let number = u64::from_str_radix(digits, radix)
        .map_err(|_| format!("expected a whole number, not {}", quoted(text)))?;
    number.try_into().map_err(|_| format!("{number} is too large"))
}

pub fn count(text: &str) -> Parsed<u64> {
    whole(text).and_then(|count| if count > 0 { Ok(count) } else { Err("the least is 1".into()) })
}

/// Case does not matter, nor whether words are joined by `-` or by `_`.
pub fn is_named(name: &str, text: &str) -> bool {
    name.replace('-', "_").eq_ignore_ascii_case(&text.replace('-', "_"))
}

pub fn one_of<T>(text: &str, choices: impl IntoIterator<Item = (&'static str, T)>) -> Parsed<T> {
    let mut names = Vec::new();
    for (name, value) in choices {
        if is_named(name, text) {
            return Ok(value);
        }
        names.push(name);
    }
    Err(format!("{} is not one of {}", quoted(text), names.join(", ")))
}

pub fn truth(text: &str) -> Parsed<bool> {
    one_of(text, [("true", true), ("false", false)])
}
