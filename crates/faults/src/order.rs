//! Asking a daemon to change its faults.

use serde::{Deserialize, Serialize};
use softib_device::protocol::{ChangeFaults, MAX_MESSAGE_LEN, Message};
use softib_device::{Error, Result};

use crate::Fault;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Order {
    /// All or none. A refusal starts with the fault's `origin`. The reply's trailer has their ids.
    Add {
        faults: Vec<(String, Fault)>,
        /// They end when the caller does.
        are_owned: bool,
    },
    /// One, or all.
    Clear(Option<u32>),
}

impl Order {
    pub fn to_message(&self) -> Result<Message> {
        let json = serde_json::to_vec(self).map_err(|error| Error::invalid(error.to_string()))?;
        if json.len() > MAX_MESSAGE_LEN - 1024 {
            return Err(Error::invalid("these faults are too long to add at once"));
        }
        Ok(Message::request(&ChangeFaults {}).with_trailer(&json))
    }

    pub fn from_message(message: &Message) -> Result<Self> {
        serde_json::from_slice(&message.trailer)
            .map_err(|error| Error::invalid(format!("the faults are malformed: {error}")))
    }
}

/// A fault that waits or lasts. The field names are those of `softib status --json`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Listed {
    pub id: u32,
    /// As `softib fault add` takes it.
    pub fault: String,
    pub is_active: bool,
    /// The packets or calls that it has hit, or its flaps.
    pub hits: u64,
}
