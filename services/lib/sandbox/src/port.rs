use std::{
    collections::VecDeque,
    net::{Ipv4Addr, TcpListener},
    sync::{Mutex, PoisonError},
};

use crate::error::{During, Error};

const REMEMBERED: usize = 256;

/// A loopback TCP port that is free now, and that this process was not given lately.
///
/// Nothing reserves it: another process may still take it first.
pub fn free_port() -> Result<u16, Error> {
    // The kernel may offer a port again before its first taker has started listening.
    static RECENT: Mutex<VecDeque<u16>> = Mutex::new(VecDeque::new());
    let mut recent = RECENT.lock().unwrap_or_else(PoisonError::into_inner);
    // Holding these open makes the kernel offer another port each time, so the loop ends.
    let mut passed_over = Vec::new();
    loop {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).during("find a free port on 127.0.0.1")?;
        let port = listener.local_addr().during("find a free port on 127.0.0.1")?.port();
        if !recent.contains(&port) {
            recent.push_front(port);
            recent.truncate(REMEMBERED);
            return Ok(port);
        }
        passed_over.push(listener);
    }
}
