//! The tokens that lines are made of.

/// One end of a cable.
#[derive(Clone, Copy)]
pub(super) struct End {
    pub number: u64,
    pub guid: Option<u64>,
}

/// A decimal number, or a hexadecimal one after `0x`.
pub(super) fn number(text: &str) -> Option<u64> {
    match text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")) {
        Some(digits) => u64::from_str_radix(digits, 16).ok(),
        // ibsim would read this as octal, and its author probably meant hexadecimal.
        None if text.len() > 1 && text.starts_with('0') => None,
        None => text.parse().ok(),
    }
}

/// The rest of a line. Each method skips white space, and takes nothing if it fails.
#[derive(Clone, Copy)]
pub(super) struct Cursor<'a>(pub &'a str);

impl<'a> Cursor<'a> {
    pub fn take(&mut self, prefix: &str) -> bool {
        self.0.trim_start().strip_prefix(prefix).map(|rest| self.0 = rest).is_some()
    }

    fn take_while(&mut self, wanted: impl Fn(&char) -> bool) -> &'a str {
        let text = self.0.trim_start();
        let (taken, rest) = text.split_at(text.find(|next| !wanted(&next)).unwrap_or(text.len()));
        self.0 = rest;
        taken
    }

    pub fn word(&mut self) -> &'a str {
        self.take_while(char::is_ascii_alphabetic)
    }

    pub fn token(&mut self) -> &'a str {
        self.take_while(char::is_ascii_alphanumeric)
    }

    pub fn decimal(&mut self) -> Option<u64> {
        let mut ahead = *self;
        let value = ahead.take_while(char::is_ascii_digit).parse().ok()?;
        *self = ahead;
        Some(value)
    }

    fn between<T>(&mut self, open: &str, close: char, read: fn(&'a str) -> Option<T>) -> Option<T> {
        let (inside, rest) = self.0.trim_start().strip_prefix(open)?.split_once(close)?;
        let value = read(inside)?;
        self.0 = rest;
        Some(value)
    }

    pub fn string(&mut self) -> Option<&'a str> {
        self.between("\"", '"', Some)
    }

    pub fn bracketed_number(&mut self) -> Option<u64> {
        self.between("[", ']', |digits| digits.trim().parse().ok())
    }

    pub fn guid(&mut self) -> Option<u64> {
        self.between("(", ')', |digits| {
            u64::from_str_radix(digits.trim().trim_start_matches("0x"), 16).ok()
        })
    }

    /// `[13][ext 6](2c90000000003)`, where the number on the chassis's front does not matter.
    pub fn end(&mut self) -> Option<End> {
        let number = self.bracketed_number()?;
        self.between("[ext", ']', |digits| digits.trim().parse::<u64>().ok());
        Some(End { number, guid: self.guid() })
    }

    /// The comment, if nothing else is left.
    pub fn comment(&mut self) -> Option<&'a str> {
        (self.take("#") || self.0.trim().is_empty()).then(|| self.0.trim())
    }
}
