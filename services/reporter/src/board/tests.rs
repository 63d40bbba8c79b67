use serde_json::json;
use tokio::time::advance;
use tonic::Code;
use ullage_model::resources::RECLAIMED_MILLICPU;
use ullage_proto::{
    plugin::{GetReportContentResponse, ReportContent},
    reporter::{Plugin, PluginOrigin, PluginState},
};

use super::*;
use crate::intake::tests::{field, registry};

pub(crate) const CNR: &str = "CustomNodeResource";

pub(crate) fn board() -> Board {
    Board::new(registry(), Duration::from_secs(60))
}

fn offering(amounts: Value) -> GetReportContentResponse {
    let content =
        vec![ReportContent::for_cnr(vec![field("Status.Resources", json!({"allocatable": amounts}))])];
    GetReportContentResponse { content, ..Default::default() }
}

impl Board {
    pub(crate) fn plugin(&self, name: &str) -> Voice {
        self.voice(name, PluginOrigin::Socket)
    }

    pub(crate) fn current(&self) -> Vec<Contribution> {
        self.state.borrow().contributions(CNR)
    }

    /// The amounts that would be published `seconds` from now, run together.
    async fn after(&self, seconds: u64) -> String {
        advance(Duration::from_secs(seconds)).await;
        self.expire();
        let (merged, _) = crate::plan::merge(&self.current());
        let amounts =
            merged.get("Status.Resources").and_then(|resources| resources["allocatable"].as_object());
        amounts.into_iter().flatten().map(|(_, amount)| amount.as_str().unwrap()).collect()
    }

    fn listed(&self) -> Vec<Plugin> {
        self.state.borrow().describe().plugins
    }
}

#[tokio::test(start_paused = true)]
async fn after_any_trouble_reclaimed_resources_stand_for_five_seconds_and_the_rest_for_the_grace() {
    let troubles: [fn(Voice) -> Option<Voice>; 4] = [
        |_| None,
        |voice| Some(voice).inspect(|voice| voice.fail("hung")),
        |voice| Some(voice).inspect(|voice| voice.report(&offering(json!({"b": -1})))),
        |voice| Some(voice).inspect(|voice| voice.report(&offering(json!({"b": "9".repeat(300_000)})))),
    ];
    for (index, trouble) in troubles.into_iter().enumerate() {
        let board = board();
        let (stays, leaves) = (board.plugin("a"), board.plugin("b"));
        stays.report(&offering(json!({"a": 1})));
        leaves.report(&offering(json!({"b": 2, RECLAIMED_MILLICPU: 3})));
        assert_eq!(board.save()["b"].fields.values().next(), Some(&json!({"allocatable": {"b": "2"}})));
        let left = trouble(leaves);
        assert!(!board.state.borrow().entries["b"].is_steady());
        for (seconds, want) in [(4, "123"), (1, "12"), (54, "12"), (1, "1")] {
            assert_eq!(board.after(seconds).await, want, "trouble {index}");
        }
        assert_eq!(board.listed().len(), 1 + left.iter().count(), "trouble {index}");
        left.iter().for_each(|voice| voice.report(&offering(json!({"b": 4}))));
        assert_eq!(
            board.listed().iter().filter(|plugin| plugin.refusals.len() + plugin.error.len() > 0).count(),
            0
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_value_that_the_server_rejects_gives_way_to_the_last_one_written() {
    let board = board();
    let voice = board.plugin("p");
    let reject = |amount: i64| {
        voice.report(&offering(json!({"x": amount})));
        board.rejected(&board.current()[0], "denied");
    };
    voice.report(&offering(json!({"x": 1})));
    board.written(CNR, &board.current(), Vec::new());
    reject(2);
    assert_eq!((board.after(29).await, &*board.listed()[0].refusals[0].reason), ("1".into(), "denied"));
    assert_eq!(board.after(1).await, "2", "the server's rules may have changed");
    reject(2);
    voice.report(&offering(json!({"x": 3})));
    assert_eq!([board.after(0).await, board.after(1).await], ["1", "3"]);
    reject(3);
    assert_eq!([board.after(28).await, board.after(1).await], ["1", ""]);

    voice.report(&offering(json!({"x": 4})));
    board.written(CNR, &board.current(), Vec::new());
    assert_eq!((board.after(600).await, board.listed()[0].refusals.len()), ("4".into(), 0));
}

#[tokio::test(start_paused = true)]
async fn a_newcomer_overrules_its_namesake_while_it_lives() {
    let board = board();
    let (old, new) = (board.plugin("p"), board.plugin("p"));
    old.report(&offering(json!({"x": 1})));
    new.fail("starting");
    assert_eq!(board.listed()[0].state(), PluginState::Live);
    new.report(&offering(json!({"x": 2})));
    old.report(&offering(json!({"x": 1})));
    old.fail("broken");
    assert_eq!((board.after(0).await, board.listed()[0].state()), ("2".into(), PluginState::Live));
    assert!(board.listed()[0].error.contains("the same name"));
    drop(new);
    old.report(&offering(json!({"x": 1})));
    assert_eq!(board.after(0).await, "1");
}

#[tokio::test(start_paused = true)]
async fn a_push_replaces_its_source_and_expires_unless_repeated() {
    let board = board();
    board.unwritten(CNR, "away");
    let push = async |source: &str, amounts| {
        board.push(source.into(), &offering(amounts).content, Duration::from_secs(10)).await
    };
    assert!(!push("s", json!({"a": 1, "b": 2})).await.unwrap().written);
    assert_eq!(board.after(9).await, "12");
    push("s", json!({"b": 3})).await.unwrap();
    assert_eq!([board.after(9).await, board.after(1).await], ["3", ""]);

    let plugin = board.plugin("plugin");
    plugin.report(&offering(json!({})));
    assert_eq!(push("plugin", json!({})).await.unwrap_err().code(), Code::AlreadyExists);
    for (source, allowed) in [((|_| "flood".into()) as fn(usize) -> String, 20), (|n| n.to_string(), 63)] {
        for n in 0..allowed {
            push(&source(n), json!({"x": 1})).await.unwrap();
        }
        assert_eq!(push(&source(allowed), json!({})).await.unwrap_err().code(), Code::ResourceExhausted);
    }
}

#[test]
fn plugins_that_keep_changing_their_names_do_not_fill_the_board() {
    let board = board();
    (0..200).for_each(|n| board.plugin(&n.to_string()).report(&offering(json!({"x": n}))));
    assert_eq!(board.listed().len(), 64);
}
