//! The transitions between reservations, as a table. Those of partially bound gangs are tested through the cache's inputs.

use std::{sync::Arc, time::Duration};

use ullage_model::{Change, Member, Place, Placement};

use super::*;
use crate::reason::Reason;

const STATES: [&str; 4] = ["Nothing", "Starving", "Nominated", "LateMembers"];

/// The event that leads to `state`. A nomination has the victim `v`.
fn entering(state: &str, now: Instant) -> UnitEvent<'static> {
    match state {
        "Starving" => UnitEvent::StarvationReserved(Vec::new()),
        "LateMembers" => {
            UnitEvent::LateMembersReserved { until: now + Duration::from_secs(60), occupants: Vec::new() }
        }
        "Nominated" => {
            let unit = Arc::new(Unit {
                members: vec![Member { uid: "p".into(), ..Member::default() }],
                ..Unit::default()
            });
            let placements = vec![Placement { uid: "p".into(), node: "a".into() }];
            let place = Place { placements, victims: vec!["v".into()], ..Place::default() };
            let (nomination, occupants) =
                Nomination::new(&unit, &place, vec![Default::default()], &Cluster::default(), now);
            UnitEvent::Nominated(nomination.into(), occupants)
        }
        _ => UnitEvent::Tick,
    }
}

/// The state after `event` comes `seconds` after `state` was entered, and how a reservation ended, if one did.
fn after(state: &str, event: UnitEvent, seconds: u64, is_victim_gone: bool) -> String {
    let (mut cluster, timeouts, start) = (Cluster::default(), Timeouts::default(), Instant::now());
    if !is_victim_gone {
        cluster.apply(Change::Occupant(Occupant {
            uid: "v".into(),
            node: "a".into(),
            ..Occupant::default()
        }));
    }
    let at = |now| Environment { cluster: &cluster, timeouts: &timeouts, now };
    let mut unit = UnitState::INITIAL;
    unit.step(entering(state, start), &at(start));
    unit.step(UnitEvent::Tick, &at(start));
    let actions = unit.step(event, &at(start + Duration::from_secs(seconds)));

    let ended = actions
        .iter()
        .find_map(|it| if let Action::ClearReservation(outcome) = it { Some(outcome) } else { None });
    if ended.is_some() {
        assert!(actions.contains(&Action::SyncLater), "the queue must hear of it: {actions:?}");
        assert_eq!(actions.contains(&Action::ReleaseVictims(vec!["v".into()])), state == "Nominated");
    }
    let name = format!("{:?}", unit.reserved).split(['(', ' ']).next().unwrap().to_owned();
    match ended {
        Some(outcome) => format!("{name}: {outcome:?}"),
        None if name == state => "-".into(),
        None => name,
    }
}

#[test]
fn each_event_ends_only_the_reservations_that_it_is_about() {
    const USED: &str = "Nothing: Used";
    const GIVEN_UP: &str = "Nothing: GivenUp";
    const EXPIRED: &str = "Nothing: Expired";
    fn synced(is_schedulable: bool, has_minimum: bool, has_members_on_nodes: bool) -> UnitEvent<'static> {
        UnitEvent::Synced { is_schedulable, has_minimum, has_members_on_nodes }
    }
    type Row = (fn() -> UnitEvent<'static>, u64, bool, [&'static str; 4]);
    let rows: [Row; 14] = [
        (|| UnitEvent::Placed, 0, false, ["-", USED, USED, "-"]),
        (|| UnitEvent::NoFit, 0, false, ["-"; 4]),
        (|| UnitEvent::NoFit, 0, true, ["-", "-", GIVEN_UP, "-"]),
        (|| synced(true, false, true), 0, false, ["-"; 4]),
        (|| synced(true, true, true), 0, false, ["-", GIVEN_UP, "-", "-"]),
        (|| synced(false, false, false), 0, false, ["-", GIVEN_UP, GIVEN_UP, GIVEN_UP]),
        (|| UnitEvent::Tick, 89, true, ["-", "-", "-", EXPIRED]),
        (|| UnitEvent::Tick, 90, true, ["-", "-", EXPIRED, EXPIRED]),
        (|| UnitEvent::Tick, 599, false, ["-", "-", "-", EXPIRED]),
        (|| UnitEvent::NominatedNodeLost, 0, false, ["-", "-", GIVEN_UP, "-"]),
        (|| UnitEvent::PreemptionFailed(None), 0, false, ["-", "-", GIVEN_UP, "-"]),
        (|| UnitEvent::StarvationEnded(ReservationOutcome::Expired), 0, false, ["-", EXPIRED, "-", "-"]),
        (|| UnitEvent::LateMembersPlaced(Vec::new()), 0, false, ["-", "-", "-", USED]),
        (
            || entering("Nominated", Instant::now()),
            0,
            false,
            ["Nominated", "Nominated: GivenUp", "Nominated: GivenUp", "Nominated"],
        ),
    ];
    for (index, (event, seconds, is_victim_gone, want)) in rows.into_iter().enumerate() {
        assert_eq!(STATES.map(|state| after(state, event(), seconds, is_victim_gone)), want, "row {index}");
    }
}

#[test]
fn a_denied_pod_is_forgotten_at_once_only_if_it_was_bound_alone() {
    let (cluster, timeouts) = (Cluster::default(), Timeouts::default());
    let env = Environment { cluster: &cluster, timeouts: &timeouts, now: Instant::now() };
    let why = Reason::BindDenied.with("no");
    for (has_siblings, want) in [
        (false, vec![Action::Forget(vec![("p".into(), why.clone())]), Action::BackOff]),
        (true, vec![Action::SetCondition("p".into(), why.clone())]),
    ] {
        let mut unit = UnitState::INITIAL;
        assert_eq!(
            unit.step(UnitEvent::BindDenied { uid: "p".into(), why: why.clone(), has_siblings }, &env),
            want
        );
        assert_eq!(unit.may_be_partially_bound(), has_siblings);
    }
}
