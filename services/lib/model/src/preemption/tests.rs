use std::sync::Arc;

use crate::{derived_labels::*, *};

/// Each pod has its UID as its `app` label, and the part of its UID before a '/' as its gang.
fn cluster() -> Cluster {
    let pod = |uid: &str, info: PodInfo| {
        let labels = Arc::new([("app".into(), uid.into())].into());
        let gang = uid.split_once('/').map_or("", |(gang, _)| gang).into();
        let pod = Some(PodInfo { labels, gang, ..info }.into());
        Occupant { uid: uid.into(), node: "n".into(), pod, ..Occupant::default() }
    };
    let labelled = |uid: &str, labels: &[(&str, &str)], info: PodInfo| {
        let mut occupant = pod(uid, info);
        let labels = labels.iter().map(|&(key, value)| (key.into(), value.into()));
        Arc::make_mut(&mut Arc::make_mut(occupant.pod.as_mut().unwrap()).labels).extend(labels);
        occupant
    };
    let plain = |uid| pod(uid, PodInfo::default());
    let mut occupants = vec![
        Occupant { pod: None, ..plain("attachment") },
        Occupant { held: true, ..plain("assumed") },
        Occupant { held: true, ..plain("pair/assumed") },
        plain("pair/bound"),
        Occupant { tenure: LifetimeClass::Resident, ..plain("daemon") },
        pod("equal", PodInfo { priority: 10, ..PodInfo::default() }),
        pod("terminating", PodInfo { is_leaving: true, ..PodInfo::default() }),
        labelled("stuck", &[(STUCK, "true")], PodInfo { is_leaving: true, ..PodInfo::default() }),
        labelled("protected", &[(PROTECTED_BELOW, "11"), (PROTECTED_BY, "key")], PodInfo::default()),
        labelled("tolerant", &[(PROTECTED_BELOW, "10"), (PROTECTED_BY, "key")], PodInfo::default()),
        labelled("unready", &[(EXEMPT_FROM_BUDGETS, "true")], PodInfo::default()),
        labelled("semi/1", &[(MINIMUM_PROTECTED_BY, "key")], PodInfo::default()),
        pod("g/head", PodInfo { is_head: true, ..PodInfo::default() }),
        pod("g/server", PodInfo { role: "server".into(), ..PodInfo::default() }),
    ];
    occupants.extend(
        ["plain", "refused", "a", "b", "twice", "own/1", "unknown/1", "high/1", "g/1", "g/2"].map(plain),
    );

    let budget = |key: &str, apps: &[&str], allowed| {
        let selector = LabelSelector(vec![Requirement::one_of("app", apps.iter().copied())]);
        Change::Budget(key.into(), Some(Budget { selector, allowed }))
    };
    let others = [
        budget("/one", &["a", "b", "twice", "unready"], 1),
        budget("/many", &["twice"], 9),
        Change::Gang("pair".into(), Some(Gang { quorum: 1.into(), priority: 0 })),
        Change::Gang("semi".into(), Some(Gang { quorum: 1.into(), priority: 0 })),
        Change::Gang("high".into(), Some(Gang { quorum: 1.into(), priority: 10 })),
        Change::Gang("g".into(), Some(Gang { quorum: Quorum::new(3, [("server".into(), 1)]), priority: 0 })),
    ];
    let mut cluster = Cluster::default();
    for change in occupants.into_iter().map(Change::Occupant).chain(others) {
        cluster.apply(change);
    }
    cluster
}

/// Why a unit of priority 10 may not evict `victims`. Empty if it may.
fn refusal(preemption: Preemption, victims: &str, evicting: &str) -> &'static str {
    let unit = Unit {
        key: "own".into(),
        priority: 10,
        preemption,
        spared: vec!["refused".into()],
        ..Unit::default()
    };
    let [victims, evicting] =
        [victims, evicting].map(|uids| Vec::from_iter(uids.split_whitespace().map(Name::new)));
    match unit.check_victims(&victims, evicting.iter(), &cluster()) {
        Ok(()) => "",
        Err(Violation::BadVictim { why, .. }) => why,
        Err(other) => panic!("{other}"),
    }
}

#[test]
fn each_refusal_of_a_victim_names_its_one_cause() {
    for (victims, want) in [
        ("plain terminating a g/1", ""),
        ("g/1 g/2 g/server g/head", ""),
        ("tolerant unready a", ""),
        ("protected", "it is protected from preemption"),
        ("stuck", "it is stuck terminating"),
        ("semi/1", "its gang would be left running below its minimum"),
        ("gone", "it is not on any node"),
        ("plain plain", "it is named twice"),
        ("attachment", "it is not a pod"),
        ("assumed", "it is not bound yet"),
        ("daemon", "it is a DaemonSet or static pod"),
        ("equal", "its priority is not below this unit's"),
        ("refused", "its eviction was refused recently"),
        ("own/1", "it is a member of this unit's own gang"),
        ("unknown/1", "its gang's minimum is not known"),
        ("high/1", "its gang's priority is not below this unit's"),
        ("a b", "its disruption budget does not allow it"),
        ("twice", "it has more than one disruption budget"),
        ("g/head", "its gang would be left running without its head"),
        ("g/1 g/2", "its gang would be left running below its minimum"),
        ("pair/bound", "its gang would be left running below its minimum"),
        ("g/server", "its gang would be left running below the minimum of a role"),
    ] {
        assert_eq!(refusal(Preemption::Allowed, victims, ""), want, "{victims}");
    }
    assert_eq!(refusal(Preemption::Never, "plain", ""), "this unit may not preempt");
    assert!(refusal(Preemption::OfStaying, "terminating", "").starts_with("it is terminating"));
}

#[test]
fn other_units_victims_count_against_budgets_and_gangs() {
    for (victims, evicting, want) in [
        ("terminating", "terminating", ""),
        ("plain", "plain", "it is about to be evicted for another unit"),
        ("a", "b", "its disruption budget does not allow it"),
        ("g/1", "g/2", "its gang would be left running below its minimum"),
    ] {
        assert_eq!(refusal(Preemption::Allowed, victims, evicting), want, "{victims}");
    }
}
