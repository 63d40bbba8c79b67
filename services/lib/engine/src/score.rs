//! How good a node is for a pod that fits it.

use std::str::FromStr;

use serde::Deserialize;

/// What makes one node better than another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Strategy {
    /// The emptiest node, with CPU and memory in balance.
    #[default]
    Spread,
    /// The fullest node.
    Pack,
}

impl FromStr for Strategy {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "spread" => Ok(Self::Spread),
            "pack" => Ok(Self::Pack),
            _ => Err("expected spread or pack"),
        }
    }
}

impl Strategy {
    /// Scores a node from the shares (0 to 1) of its CPU, memory and pod count that would be taken with the
    /// pod on it. Higher is better.
    #[inline]
    pub fn score(self, cpu: f64, memory: f64, pods: f64) -> u32 {
        // Enough to separate nodes for pods that request nothing, too little to outweigh a request.
        const POD_COUNT_WEIGHT: f64 = 0.01;
        let taken = (cpu + memory) / 2.0;
        let score = match self {
            Self::Spread => {
                (1.0 - taken) + (1.0 - (cpu - memory).abs() / 2.0) + POD_COUNT_WEIGHT * (1.0 - pods)
            }
            Self::Pack => taken + POD_COUNT_WEIGHT * pods,
        };
        (score * 1e6) as u32
    }
}

#[cfg(test)]
mod tests {
    use super::Strategy::{Pack, Spread};

    #[test]
    fn spread_prefers_empty_then_balanced_nodes() {
        assert!(Spread.score(0.2, 0.2, 0.9) > Spread.score(0.3, 0.3, 0.1));
        assert!(Spread.score(0.4, 0.4, 0.1) > Spread.score(0.1, 0.7, 0.1));
        assert!(Spread.score(0.0, 0.0, 0.01) > Spread.score(0.0, 0.0, 0.02));
    }

    #[test]
    fn pack_prefers_full_nodes() {
        assert!(Pack.score(0.9, 0.5, 0.1) > Pack.score(0.6, 0.6, 0.9));
        assert!(Pack.score(0.0, 0.0, 0.02) > Pack.score(0.0, 0.0, 0.01));
    }
}
