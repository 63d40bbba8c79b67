//! Timeouts and limits that clients and servers share.

use std::time::Duration;

/// How long a call may wait for its response to begin, unless it sets a deadline of its own.
pub(crate) const DEADLINE: Duration = Duration::from_secs(10);
pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// A TCP peer is pinged this often, and dropped if it is silent for as long again.
pub(crate) const KEEPALIVE: Duration = Duration::from_secs(5);
/// More calls than this awaiting their response are refused with RESOURCE_EXHAUSTED.
pub(crate) const MAX_CALLS_IN_FLIGHT: usize = 256;
