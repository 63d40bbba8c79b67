//! A cgroup's CPU weight, in the terms of either version.

use std::path::Path;

use super::{Error, read, write};

const MIN_SHARES: i64 = 2;
const MAX_SHARES: i64 = 1 << 18;
const MAX_V2_WEIGHT: i64 = 10_000;

/// The weight of a cgroup whose pods request so many millicores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Weight {
    /// What the kubelet would write.
    Kubelet(i64),
    /// As many times the lowest weight as in version 1. In version 2 the kubelet gives 100m only four times, for 51.
    AsInV1(i64),
}

impl Weight {
    pub(crate) const LOWEST: Self = Self::Kubelet(0);

    fn number(self, is_v2: bool) -> i64 {
        let (Self::Kubelet(millicpu) | Self::AsInV1(millicpu)) = self;
        let shares = (millicpu.saturating_mul(1024) / 1000).clamp(MIN_SHARES, MAX_SHARES);
        match self {
            _ if !is_v2 => shares,
            Self::Kubelet(_) => 1 + (shares - MIN_SHARES) * (MAX_V2_WEIGHT - 1) / (MAX_SHARES - MIN_SHARES),
            Self::AsInV1(_) => (shares / MIN_SHARES).min(MAX_V2_WEIGHT),
        }
    }

    pub(super) fn file(is_v2: bool) -> &'static str {
        if is_v2 { "cpu.weight" } else { "cpu.shares" }
    }

    pub(super) fn is_set_on(self, dir: &Path, is_v2: bool) -> Result<bool, Error> {
        Ok(read(&dir.join(Self::file(is_v2)))?.trim().parse() == Ok(self.number(is_v2)))
    }

    pub(super) fn set_on(self, dir: &Path, is_v2: bool) -> Result<(), Error> {
        if self.is_set_on(dir, is_v2)? {
            return Ok(());
        }
        write(&dir.join(Self::file(is_v2)), &self.number(is_v2).to_string())
    }
}

/// Sets `cpu.idle`, and says whether the kernel has it. While it is set the kernel refuses a weight, and clearing it
/// leaves the default weight.
pub(super) fn set_idle(dir: &Path, is_idle: bool) -> Result<Idle, Error> {
    let (path, wanted) = (dir.join("cpu.idle"), if is_idle { "1" } else { "0" });
    match read(&path) {
        Err(_) => Ok(Idle::Unsupported),
        Ok(text) if text.trim() == wanted => Ok(Idle::Unchanged),
        Ok(_) => write(&path, wanted).map(|()| Idle::Changed),
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Idle {
    /// Before Linux 5.15.
    Unsupported,
    Unchanged,
    Changed,
}

#[cfg(test)]
mod tests {
    use super::{Weight::*, *};

    #[test]
    fn weights_are_the_kubelets() {
        let weights =
            [Weight::LOWEST, Kubelet(100), Kubelet(1000), Kubelet(i64::MAX), AsInV1(100), AsInV1(64_000)];
        assert_eq!(weights.map(|it| it.number(false)), [2, 102, 1024, 262_144, 102, 65_536]);
        assert_eq!(weights.map(|it| it.number(true)), [1, 4, 39, 10_000, 51, 10_000]);
    }
}
