use serde_json::{Value, json};
use tokio::time::advance;
use tonic::Code;
use ullage_model::resources::RECLAIMED_MILLICPU;
use ullage_proto::{
    plugin::{GetReportContentResponse, ReportContent},
    reporter::{Plugin, PluginOrigin, PluginState},
};

use super::*;
use crate::parse::tests::{field, registry};

pub(crate) const CNR: &str = "CustomNodeResource";

pub(crate) fn store() -> ReportStore {
    ReportStore::new(registry(), Duration::from_secs(60))
}

fn reporting(amounts: Value) -> GetReportContentResponse {
    let content =
        vec![ReportContent::for_cnr(vec![field("Status.Resources", json!({"allocatable": amounts}))])];
    GetReportContentResponse { content, ..Default::default() }
}

impl ReportStore {
    pub(crate) fn plugin(&self, name: &str) -> PluginSession {
        self.session(name, PluginOrigin::Socket)
    }

    pub(crate) fn current(&self) -> Vec<Contribution> {
        self.state.borrow().contributions(CNR)
    }

    /// The amounts that would be published `seconds` from now, concatenated.
    async fn after(&self, seconds: u64) -> String {
        advance(Duration::from_secs(seconds)).await;
        self.expire();
        let (merged, _) = crate::desired::merge(&self.current());
        let amounts =
            merged.get("Status.Resources").and_then(|resources| resources["allocatable"].as_object());
        amounts.into_iter().flatten().map(|(_, amount)| amount.as_str().unwrap()).collect()
    }

    fn listed(&self) -> Vec<Plugin> {
        self.state.borrow().describe().plugins
    }
}

#[tokio::test(start_paused = true)]
async fn after_any_failure_reclaimed_resources_are_kept_for_five_seconds_and_the_rest_for_the_grace_period() {
    let failures: [fn(PluginSession) -> Option<PluginSession>; 4] = [
        |_| None,
        |session| Some(session).inspect(|session| session.fail("hung")),
        |session| Some(session).inspect(|session| session.report(&reporting(json!({"b": -1})))),
        |session| {
            Some(session).inspect(|session| session.report(&reporting(json!({"b": "9".repeat(300_000)}))))
        },
    ];
    for (index, failure) in failures.into_iter().enumerate() {
        let store = store();
        let stays = store.plugin("a");
        let leaves = store.plugin("b");
        stays.report(&reporting(json!({"a": 1})));
        leaves.report(&reporting(json!({"b": 2, RECLAIMED_MILLICPU: 3})));
        assert_eq!(store.save()["b"].fields.values().next(), Some(&json!({"allocatable": {"b": "2"}})));
        assert!(!store.state.borrow().has_deadlines());
        let left = failure(leaves);
        assert!(store.state.borrow().has_deadlines(), "failure {index}");
        for (seconds, want) in [(4, "123"), (1, "12"), (54, "12"), (1, "1")] {
            assert_eq!(store.after(seconds).await, want, "failure {index}");
        }
        assert_eq!(store.listed().len(), 1 + left.iter().count(), "failure {index}");
        if let Some(session) = &left {
            session.report(&reporting(json!({"b": 4})));
        }
        assert_eq!(
            store.listed().iter().filter(|plugin| plugin.refusals.len() + plugin.error.len() > 0).count(),
            0
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_value_that_the_server_rejects_is_replaced_by_the_last_one_written() {
    let store = store();
    let session = store.plugin("p");
    let reject = |amount: i64| {
        session.report(&reporting(json!({"x": amount})));
        store.record_rejection(&store.current()[0], "denied");
    };
    session.report(&reporting(json!({"x": 1})));
    store.record_write(CNR, &store.current(), Vec::new());
    reject(2);
    assert_eq!((store.after(29).await, &*store.listed()[0].refusals[0].reason), ("1".into(), "denied"));
    assert_eq!(store.after(1).await, "2", "the server's rules may have changed");
    reject(2);
    session.report(&reporting(json!({"x": 3})));
    assert_eq!([store.after(0).await, store.after(1).await], ["1", "3"]);
    reject(3);
    assert_eq!([store.after(28).await, store.after(1).await], ["1", ""]);

    session.report(&reporting(json!({"x": 4})));
    store.record_write(CNR, &store.current(), Vec::new());
    assert_eq!((store.after(600).await, store.listed()[0].refusals.len()), ("4".into(), 0));
}

#[tokio::test(start_paused = true)]
async fn a_newer_plugin_overrides_one_of_the_same_name_while_it_is_live() {
    let store = store();
    let old = store.plugin("p");
    let new = store.plugin("p");
    old.report(&reporting(json!({"x": 1})));
    new.fail("starting");
    assert_eq!(store.listed()[0].state(), PluginState::Live);
    new.report(&reporting(json!({"x": 2})));
    old.report(&reporting(json!({"x": 1})));
    old.fail("broken");
    assert_eq!((store.after(0).await, store.listed()[0].state()), ("2".into(), PluginState::Live));
    assert!(store.listed()[0].error.contains("the same name"));
    drop(new);
    old.report(&reporting(json!({"x": 1})));
    assert_eq!(store.after(0).await, "1");
}

#[tokio::test(start_paused = true)]
async fn a_push_replaces_its_source_and_expires_unless_repeated() {
    let store = store();
    store.record_write_error(CNR, "away");
    let push = async |source: &str, amounts| {
        store.push(source.into(), &reporting(amounts).content, Duration::from_secs(10)).await
    };
    assert!(!push("s", json!({"a": 1, "b": 2})).await.unwrap().written);
    assert_eq!(store.after(9).await, "12");
    push("s", json!({"b": 3})).await.unwrap();
    assert_eq!([store.after(9).await, store.after(1).await], ["3", ""]);

    let plugin = store.plugin("plugin");
    plugin.report(&reporting(json!({})));
    assert_eq!(push("plugin", json!({})).await.unwrap_err().code(), Code::AlreadyExists);
    for (source, allowed) in [((|_| "flood".into()) as fn(usize) -> String, 20), (|n| n.to_string(), 63)] {
        for n in 0..allowed {
            push(&source(n), json!({"x": 1})).await.unwrap();
        }
        assert_eq!(push(&source(allowed), json!({})).await.unwrap_err().code(), Code::ResourceExhausted);
    }
}

#[test]
fn plugins_that_keep_changing_their_names_do_not_fill_the_store() {
    let store = store();
    for n in 0..200 {
        store.plugin(&n.to_string()).report(&reporting(json!({"x": n})));
    }
    assert_eq!(store.listed().len(), 64);
}
