//! The `remote` of a plugin in the configuration.

use std::time::Duration;

use serde::{Deserialize, Deserializer, de::Error};
use ullage_mesh::Addr;

/// The cache drops a scheduler that decides nothing for 15 s.
const MAX_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct Settings {
    #[serde(deserialize_with = "address")]
    pub(super) address: Addr,
    #[serde(default = "default_timeout", deserialize_with = "timeout")]
    pub(super) timeout: Duration,
    #[serde(default)]
    pub(super) failure_policy: FailurePolicy,
    #[serde(default = "default_max_in_flight", deserialize_with = "max_in_flight")]
    pub(super) max_in_flight: u8,
}

/// What becomes of a unit when the plugin gives no usable answer in time.
#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize)]
pub(super) enum FailurePolicy {
    /// The unit waits, and is tried again.
    #[default]
    Fail,
    /// The unit is placed as if the plugin were not listed.
    Ignore,
}

fn default_timeout() -> Duration {
    Duration::from_secs(1)
}

fn default_max_in_flight() -> u8 {
    16
}

fn max_in_flight<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u8, D::Error> {
    let count = u8::deserialize(deserializer).ok().filter(|&count| count > 0);
    count.ok_or_else(|| D::Error::custom("expected a whole number from 1 to 255"))
}

fn address<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Addr, D::Error> {
    String::deserialize(deserializer)?.parse().map_err(D::Error::custom)
}

fn timeout<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    let time = String::deserialize(deserializer).ok().and_then(|text| humantime::parse_duration(&text).ok());
    time.filter(|time| (Duration::from_millis(1)..=MAX_TIMEOUT).contains(time))
        .ok_or_else(|| D::Error::custom("expected a time with its unit, from 1ms to 10s"))
}
