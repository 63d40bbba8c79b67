//! A service that does a fixed amount of arithmetic for each request, and its open-loop client.
//!
//! The service works out each latency, because the client shares its machine and would add its own wait for a CPU.

use std::{
    env,
    hint::black_box,
    io,
    os::unix::net::UnixDatagram,
    thread,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result};

/// The variables that give the service its socket and its number of threads.
pub(super) const VARIABLES: [&str; 2] = ["COLOCATED_SOCKET", "COLOCATED_THREADS"];
const CLIENT_SOCKET: &str = "/run/client.sock";
const TIMEOUT: Duration = Duration::from_secs(30);

/// The QoS class of one of the service's pods.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    Burstable,
    Guaranteed,
}

impl Class {
    pub(super) fn socket(self) -> &'static str {
        match self {
            Self::Burstable => "/run/burstable.sock",
            Self::Guaranteed => "/run/guaranteed.sock",
        }
    }
}

/// A request is the rounds to do and when it was sent. A reply is zero and the latency.
fn pack(first: u64, second: u64) -> [u8; 16] {
    (u128::from(first) << 64 | u128::from(second)).to_be_bytes()
}

fn receive(socket: &UnixDatagram) -> io::Result<(u64, u64)> {
    let mut bytes = [0; 16];
    socket.recv(&mut bytes)?;
    let both = u128::from_be_bytes(bytes);
    Ok(((both >> 64) as u64, both as u64))
}

fn nanos_now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64
}

fn work(rounds: u64) {
    (0..rounds).fold(1_u64, |state, round| black_box(state.rotate_left(7).wrapping_mul(31) ^ round));
}

/// How many rounds take `time` at this machine's best.
pub(super) fn rounds_for(time: Duration) -> u64 {
    const SAMPLE_ROUNDS: u64 = 1 << 20;
    let sample = |_| {
        let start = Instant::now();
        work(SAMPLE_ROUNDS);
        start.elapsed()
    };
    (SAMPLE_ROUNDS as f64 * time.div_duration_f64((0..20).map(sample).min().unwrap_or(time))) as u64
}

/// Serves until it is killed.
pub fn serve() -> io::Result<()> {
    let [socket, threads] = VARIABLES.map(|name| env::var(name).map_err(io::Error::other));
    let socket = UnixDatagram::bind(socket?)?;
    let threads: usize = threads?.parse().map_err(io::Error::other)?;
    let answer = || loop {
        let (rounds, sent) = receive(&socket)?;
        work(rounds);
        socket.send_to(&pack(0, nanos_now().saturating_sub(sent)), CLIENT_SOCKET)?;
    };
    thread::scope(|scope| {
        for _ in 1..threads {
            scope.spawn(answer);
        }
        answer()
    })
}

#[derive(Clone, Copy)]
pub(super) struct Load {
    /// The pods that take the requests in turn.
    pub(super) classes: &'static [Class],
    pub(super) rounds: u64,
    pub(super) per_second: f64,
    pub(super) duration: Duration,
    pub(super) seed: u64,
}

impl Load {
    /// Poisson arrivals, the same ones for the same seed. Returns each latency.
    pub(super) fn send(self) -> Result<Vec<Duration>> {
        let mut rng = fastrand::Rng::with_seed(self.seed);
        let mut at = Duration::ZERO;
        let next = || {
            at += Duration::from_secs_f64(-(1.0 - rng.f64()).ln() / self.per_second);
            (at < self.duration).then_some(at)
        };
        let arrivals: Vec<_> = std::iter::from_fn(next).collect();
        let _ = std::fs::remove_file(CLIENT_SOCKET);
        let socket = UnixDatagram::bind(CLIENT_SOCKET)?;
        let start = Instant::now();
        socket.set_read_timeout(Some(TIMEOUT))?;
        socket.set_write_timeout(Some(TIMEOUT))?;
        thread::scope(|scope| {
            scope.spawn(|| {
                arrivals.iter().zip(self.classes.iter().cycle()).try_for_each(|(&due, class)| {
                    thread::sleep(due.saturating_sub(start.elapsed()));
                    socket.send_to(&pack(self.rounds, nanos_now()), class.socket()).map(drop)
                })
            });
            let latency =
                |_| Ok(Duration::from_nanos(receive(&socket).context("the service did not answer")?.1));
            arrivals.iter().map(latency).collect()
        })
    }
}
