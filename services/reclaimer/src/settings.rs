//! The thresholds: the flags, and what a NodeSLO overrides of them.

use clap::{Arg, ArgAction, ArgMatches, Command, builder::RangedI64ValueParser, parser::ValueSource};
use ullage_proto::{
    informer::Thresholds,
    reclaimer::{self as pb, Settings},
};

/// How far below its threshold eviction aims, unless the lower percentage is set.
const LOWER_GAP: u32 = 2;

#[derive(Clone, Copy, Debug, clap::Args)]
pub(crate) struct Flags {
    /// With false, offer nothing and put reclaimed pods' cgroups back as the kubelet had them
    #[arg(long, env = "ULLAGE_ENABLE", value_name = "BOOL", action = ArgAction::Set, default_value_t = true)]
    enable: bool,
    /// Offer CPU until this share of the node would be in use
    #[arg(long, env = "ULLAGE_CPU_RECLAIM_THRESHOLD_PERCENT", default_value_t = 60)]
    #[arg(value_name = "PERCENT", value_parser = percent())]
    cpu_reclaim_threshold_percent: u32,
    /// Offer memory until this share of the node would be in use
    #[arg(long, env = "ULLAGE_MEMORY_RECLAIM_THRESHOLD_PERCENT", default_value_t = 65)]
    #[arg(value_name = "PERCENT", value_parser = percent())]
    memory_reclaim_threshold_percent: u32,
    /// What other pods count for in the offer of CPU
    #[arg(long, env = "ULLAGE_CPU_CALCULATE_POLICY", value_name = "POLICY", default_value = "usage")]
    pub(crate) cpu_calculate_policy: Policy,
    /// What other pods count for in the offer of memory
    #[arg(long, env = "ULLAGE_MEMORY_CALCULATE_POLICY", value_name = "POLICY", default_value = "usage")]
    pub(crate) memory_calculate_policy: Policy,
    /// How other pods are protected from reclaimed pods' use of CPU
    #[arg(long, env = "ULLAGE_CPU_POLICY", value_name = "POLICY", default_value = "weight")]
    cpu_policy: CpuPolicy,
    /// Throttle reclaimed pods while another pod waits for this much more of its time than its baseline
    #[arg(long, env = "ULLAGE_DELAY_THRESHOLD_PERCENT", default_value_t = 10)]
    #[arg(value_name = "PERCENT", value_parser = clap::value_parser!(u32).range(1..=100))]
    delay_threshold_percent: u32,
    /// Throttle a reclaimed pod that reads this share of its memory from disk again each second. 0 is never
    #[arg(long, env = "ULLAGE_THRASH_THRESHOLD_PERCENT", default_value_t = 50)]
    #[arg(value_name = "PERCENT", value_parser = percent())]
    thrash_threshold_percent: u32,
    #[command(flatten)]
    suppress: SuppressThreshold,
    /// Leave reclaimed pods this share of the node's CPU all the same
    #[arg(long, env = "ULLAGE_CPU_SUPPRESS_MIN_PERCENT", default_value_t = 0)]
    #[arg(value_name = "PERCENT", value_parser = percent())]
    cpu_suppress_min_percent: u32,
    /// Evict reclaimed pods once this share of the node's memory is in use
    #[arg(long, env = "ULLAGE_MEMORY_EVICT_THRESHOLD_PERCENT", default_value_t = 70)]
    #[arg(value_name = "PERCENT", value_parser = percent())]
    memory_evict_threshold_percent: u32,
    /// Evict enough to get down to this share [default: 2 below the threshold]
    #[arg(long, env = "ULLAGE_MEMORY_EVICT_LOWER_PERCENT", value_name = "PERCENT", value_parser = percent())]
    memory_evict_lower_percent: Option<u32>,
    /// Kill reclaimed pods, without waiting for their eviction, once this share is in use
    #[arg(long, env = "ULLAGE_MEMORY_KILL_THRESHOLD_PERCENT", default_value_t = 90)]
    #[arg(value_name = "PERCENT", value_parser = percent())]
    memory_kill_threshold_percent: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum CpuPolicy {
    /// They use whatever is idle at the lowest weight, and are throttled while other pods are delayed
    Weight,
    /// Each is limited to its request, and all together by the suppress threshold
    Quota,
}

/// A flag whose default counts only under the quota policy. The derived parser cannot say whether it was given.
#[derive(Clone, Copy, Debug)]
struct SuppressThreshold {
    percent: u32,
    is_given: bool,
}

impl SuppressThreshold {
    const FLAG: &str = "cpu-suppress-threshold-percent";
}

impl clap::Args for SuppressThreshold {
    fn augment_args(command: Command) -> Command {
        let help = "Throttle reclaimed pods to keep the node's CPU use under this share. The default is for quota alone";
        let flag =
            Arg::new(Self::FLAG).long(Self::FLAG).env("ULLAGE_CPU_SUPPRESS_THRESHOLD_PERCENT").help(help);
        command.arg(flag.value_name("PERCENT").value_parser(percent()).default_value("65"))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for SuppressThreshold {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let percent = matches.get_one(Self::FLAG).copied().unwrap_or_default();
        Ok(Self { percent, is_given: matches.value_source(Self::FLAG) != Some(ValueSource::DefaultValue) })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|parsed| *self = parsed)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Policy {
    /// What they use
    Usage,
    /// What each uses or requests, whichever is more
    #[value(alias = "maxUsageRequest")]
    MaxUsageRequest,
    /// What they request. The system counts for its reservation alone
    Request,
}

fn percent() -> RangedI64ValueParser<u32> {
    clap::value_parser!(u32).range(..=100)
}

/// `percent` of `capacity`, rounded down.
pub(crate) fn share(capacity: i64, percent: u32) -> i64 {
    (i128::from(capacity) * i128::from(percent) / 100) as i64
}

impl Flags {
    /// Refuses flags that contradict each other. A NodeSLO with the same mistakes is corrected instead, because
    /// nobody would see it refused.
    pub(crate) fn check(&self) -> Result<(), &'static str> {
        if self.memory_evict_lower_percent.is_some_and(|lower| lower >= self.memory_evict_threshold_percent) {
            return Err("--memory-evict-lower-percent must be below --memory-evict-threshold-percent");
        }
        if self.cpu_suppress_min_percent > self.suppress_threshold() {
            return Err("--cpu-suppress-min-percent must not be above --cpu-suppress-threshold-percent");
        }
        Ok(())
    }

    fn suppress_threshold(&self) -> u32 {
        if self.suppress.is_given || self.cpu_policy == CpuPolicy::Quota {
            self.suppress.percent
        } else {
            100
        }
    }

    /// The flags, overridden by what a NodeSLO has `written`. If limits are enforced, the reclaim thresholds are
    /// capped, so that nothing is offered that would be throttled or evicted.
    pub(crate) fn settings(&self, written: &Thresholds, is_enforced: bool) -> Settings {
        let valid = |percent: Option<i64>| u32::try_from(percent?).ok().filter(|&percent| percent <= 100);
        let suppress = valid(written.cpu_suppress_threshold_percent).unwrap_or(self.suppress_threshold());
        let evict =
            valid(written.memory_evict_threshold_percent).unwrap_or(self.memory_evict_threshold_percent);
        let lower = valid(written.memory_evict_lower_percent).or(self.memory_evict_lower_percent);
        let lower = lower.filter(|&lower| lower < evict).unwrap_or(evict.saturating_sub(LOWER_GAP));
        let kill = Some(self.memory_kill_threshold_percent).filter(|&kill| kill > evict);
        let under = |threshold: u32, limit| if is_enforced { threshold.min(limit) } else { threshold };
        Settings {
            enabled: written.enable.unwrap_or(self.enable),
            cpu_reclaim_threshold_percent: under(self.cpu_reclaim_threshold_percent, suppress),
            memory_reclaim_threshold_percent: under(self.memory_reclaim_threshold_percent, lower),
            cpu_suppress_threshold_percent: suppress,
            cpu_suppress_min_percent: valid(written.cpu_suppress_min_percent)
                .unwrap_or(self.cpu_suppress_min_percent),
            memory_evict_threshold_percent: evict,
            memory_evict_lower_percent: lower,
            memory_kill_threshold_percent: kill.unwrap_or(evict.midpoint(100)),
            cpu_policy: match self.cpu_policy {
                CpuPolicy::Weight => pb::CpuPolicy::Weight.into(),
                CpuPolicy::Quota => pb::CpuPolicy::Quota.into(),
            },
            delay_threshold_percent: self.delay_threshold_percent,
            thrash_threshold_percent: self.thrash_threshold_percent,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::flags;

    /// Reclaim of CPU and memory, suppress, evict, lower and kill.
    fn percents(args: &str, written: Thresholds) -> [u32; 6] {
        let it = flags(&format!("--cpu-policy quota {args}")).settings(&written, true);
        [
            it.cpu_reclaim_threshold_percent,
            it.memory_reclaim_threshold_percent,
            it.cpu_suppress_threshold_percent,
            it.memory_evict_threshold_percent,
            it.memory_evict_lower_percent,
            it.memory_kill_threshold_percent,
        ]
    }

    #[test]
    fn only_the_fields_that_a_node_slo_writes_override_the_flags() {
        let evict = |threshold, lower| Thresholds {
            memory_evict_threshold_percent: Some(threshold),
            memory_evict_lower_percent: lower,
            ..Thresholds::default()
        };
        assert_eq!(percents("", Thresholds::default()), [60, 65, 65, 70, 68, 90]);
        assert_eq!(
            percents("--cpu-suppress-threshold-percent 40", evict(80, None)),
            [40, 65, 40, 80, 78, 90]
        );
        assert_eq!(percents("", evict(50, Some(45))), [60, 45, 65, 50, 45, 90]);
        assert_eq!(percents("", evict(96, Some(96))), [60, 65, 65, 96, 94, 98]);
        assert_eq!(percents("", evict(1, Some(-1))), [60, 0, 65, 1, 0, 90]);
        assert_eq!(percents("", evict(101, None)), percents("", Thresholds::default()));
        for (args, enable, want) in
            [("", None, true), ("", Some(false), false), ("--enable false", Some(true), true)]
        {
            assert_eq!(
                flags(args).settings(&Thresholds { enable, ..Thresholds::default() }, true).enabled,
                want
            );
        }
    }

    #[test]
    fn under_the_weight_policy_only_a_suppress_threshold_that_was_set_counts() {
        for (args, written, want) in
            [("", None, 100), ("--cpu-suppress-threshold-percent 65", None, 65), ("", Some(50), 50)]
        {
            let written = Thresholds { cpu_suppress_threshold_percent: written, ..Thresholds::default() };
            assert_eq!(flags(args).settings(&written, true).cpu_suppress_threshold_percent, want);
        }
    }

    #[test]
    fn flags_that_contradict_each_other_are_refused() {
        assert!(flags("--memory-evict-lower-percent 69").check().is_ok());
        for (flag, value) in [("--memory-evict-lower-percent", 70), ("--cpu-suppress-min-percent", 66)] {
            assert!(
                flags(&format!("--cpu-policy quota {flag} {value}")).check().unwrap_err().starts_with(flag)
            );
        }
    }
}
