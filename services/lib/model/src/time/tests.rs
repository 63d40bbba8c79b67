use super::*;
use crate::{Change, Member, Node};

/// A node of 8 GPUs at the date 100. Each pod has its GPUs, its end or 0, and the unit that it was backfilled for.
fn start(wanted: i64, pods: &[(i64, i64, &str)]) -> (Option<i64>, i64, String) {
    let mut cluster = Cluster::default();
    cluster.set_date(std::time::UNIX_EPOCH + std::time::Duration::from_secs(100));
    cluster.apply(Change::Node(
        Node { name: "a".into(), allocatable: [("gpu", 8)].into(), ..Node::default() }.into(),
    ));
    for (index, &(gpus, end, unit)) in pods.iter().enumerate() {
        let labels = [(ENDS, end.to_string()), (BACKFILLED_FOR, unit.into())].into_iter().filter(|_| end > 0);
        let labels = Labels::from_iter(labels.map(|(key, value)| (key.into(), value.into()))).into();
        cluster.apply(Change::Occupant(Occupant {
            uid: index.to_string().into(),
            node: "a".into(),
            requests: [("gpu", gpus)].into(),
            pod: Some(PodInfo { labels, ..PodInfo::default() }.into()),
            ..Occupant::default()
        }));
    }
    let (start, needed) = cluster.free_at(0, &[("gpu", wanted)].into(), "g");
    (start.known(), start.date, needed.iter().map(|it| it.uid.as_str()).collect())
}

#[test]
fn resources_are_free_once_enough_pods_have_ended() {
    let pods = [(2, 300, ""), (0, 150, ""), (2, 200, ""), (2, 0, "")];
    assert_eq!(start(2, &pods), (Some(100), 100, "".into()));
    assert_eq!(start(4, &pods), (Some(200), 200, "2".into()));
    assert_eq!(start(6, &pods), (Some(300), 300, "20".into()));
    assert_eq!(start(8, &pods), (None, 300, "320".into()), "the earliest start is still known");
}

#[test]
fn an_overdue_pod_has_no_known_end_unless_it_was_backfilled_for_the_unit() {
    assert_eq!(["", "other", "g"].map(|unit| start(8, &[(1, 99, unit)]).0), [None, None, Some(100)]);
}

#[test]
fn a_unit_ends_with_its_last_member() {
    let end = |members: &[&[(&str, &str)]]| {
        let labels = |it: &[(&str, &str)]| {
            Labels::from_iter(it.iter().map(|&(key, value)| (key.into(), value.into())))
        };
        let members =
            members.iter().map(|it| Member { labels: labels(it).into(), ..Member::default() }).collect();
        Unit { members, ..Unit::default() }.backfill_end(100)
    };
    assert_eq!(end(&[&[(RUN_TIME, "10")], &[(RUN_TIME, "900"), (ENDS, "200")]]), Some(205));
    assert_eq!(end(&[&[(RUN_TIME, "10")], &[]]), None);
    assert_eq!(end(&[&[(RUN_TIME, "9223372036854775807")]]), Some(i64::MAX));
}
