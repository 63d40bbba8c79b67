//! What pods and Jobs say about how long they run, and about being moved.

use std::time::Duration;

use jiff::{Span, SpanRelativeTo};
use ullage_model::Name;

use crate::{
    Object,
    annotations::{BACKFILLED_FOR, EXPECTED_RUNTIME, MOVABLE},
};

const MAX_RUNTIME: Duration = Duration::from_secs(400 * 86_400);
/// Kubernetes' default.
const GRACE_SECONDS: i64 = 30;

/// What a pod says about its end. Most pods say nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PodTimes {
    /// The pod's `activeDeadlineSeconds`.
    pub deadline_seconds: Option<i64>,
    /// The run time that the pod's annotation estimates.
    pub expected_seconds: Option<i64>,
    /// The pod's `terminationGracePeriodSeconds`, unless that is the default. See [`grace`](Self::grace).
    pub grace_seconds: Option<i64>,
    /// The pod's own answer to whether it may be moved.
    pub is_movable: Option<bool>,
    /// The key of the unit whose reservation the pod was bound in.
    pub backfilled_for: Option<Name>,
    /// Why one of those annotations is ignored.
    pub ignored: Option<Name>,
}

impl PodTimes {
    pub(crate) fn of<S, T>(
        pod: &Object<S, T>,
        deadline_seconds: Option<i64>,
        grace: Option<i64>,
    ) -> Option<Box<Self>> {
        let is_movable = pod.annotation(MOVABLE).map(|text| {
            let answer = text.trim().to_lowercase().parse();
            answer.map_err(|_| {
                format!("{MOVABLE} is {:?}, and must be \"true\" or \"false\"", format!("{text:.40}"))
            })
        });
        let (is_movable, expected) = (is_movable.transpose(), expected_seconds(pod));
        let times = Self {
            deadline_seconds,
            grace_seconds: grace.filter(|&seconds| seconds != GRACE_SECONDS),
            backfilled_for: pod.annotation(BACKFILLED_FOR).map(Name::from),
            ignored: expected.as_ref().err().or(is_movable.as_ref().err()).map(Name::from),
            expected_seconds: expected.unwrap_or_default(),
            is_movable: is_movable.unwrap_or_default(),
        };
        (times != Self::default()).then(|| times.into())
    }

    /// The seconds that the pod may take to stop.
    pub fn grace(&self) -> i64 {
        self.grace_seconds.unwrap_or(GRACE_SECONDS).max(0)
    }
}

/// The run time that the object's annotation estimates, or why that cannot be read.
pub(crate) fn expected_seconds<S, T>(object: &Object<S, T>) -> Result<Option<i64>, String> {
    let Some(text) = object.annotation(EXPECTED_RUNTIME) else { return Ok(None) };
    // `10:30` could be hours or minutes.
    let time = parse_duration(text.trim())
        .filter(|time| !time.is_zero() && *time <= MAX_RUNTIME && !text.contains(':'));
    time.map(|time| Some(time.as_secs_f64().ceil() as i64)).ok_or_else(|| {
        format!(
            "{EXPECTED_RUNTIME} is {:?}, and must be a time such as 90m or 1h30m, up to 400d",
            format!("{text:.40}")
        )
    })
}

pub(crate) fn parse_duration(text: &str) -> Option<Duration> {
    if text == "0" {
        return Some(Duration::ZERO);
    }
    text.parse::<Span>().ok()?.to_duration(SpanRelativeTo::days_are_24_hours()).ok()?.try_into().ok()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{Pod, decode};

    fn read(key: &str, text: &str) -> PodTimes {
        let pod: Pod = decode(&json!({"metadata": {"annotations": {key: text}}})).unwrap();
        *pod.times.unwrap()
    }

    #[test]
    fn a_run_time_needs_its_unit() {
        for text in ["90m", " 1h30m ", "1.5h", "5400s", "1 hour, 30 minutes", "PT90M"] {
            assert_eq!(read(EXPECTED_RUNTIME, text).expected_seconds, Some(5400), "{text}");
        }
        for text in ["90", "01:30:00", "", "0s", "-1h", "401d", "soon"] {
            let times = read(EXPECTED_RUNTIME, text);
            assert_eq!(times.expected_seconds, None);
            assert!(times.ignored.unwrap().contains(&format!("is {text:?}")));
        }
    }

    #[test]
    fn only_true_opts_in() {
        assert_eq!(
            ["true", "True", "false", "yes"].map(|text| read(MOVABLE, text).is_movable),
            [Some(true), Some(true), Some(false), None]
        );
        assert!(read(MOVABLE, "yes").ignored.is_some());
    }
}
