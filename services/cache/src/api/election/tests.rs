use std::{
    convert::Infallible,
    sync::{Arc, Mutex},
};

use http::{Method, Request, Response, StatusCode};
use kube::client::Body;
use serde_json::json;
use tokio::time::sleep;

use super::*;

const DURATION: Duration = Duration::from_secs(15);

/// An API server that stores one Lease and answers at once.
fn api_server() -> Client {
    let stored = Arc::new(Mutex::new(None));
    let answer = move |request: Request<Body>| {
        let stored = stored.clone();
        async move {
            if request.method() != Method::GET {
                let lease = request.into_body().collect_bytes().await.unwrap();
                *stored.lock().unwrap() = Some(lease.to_vec());
            }
            let not_found = json!({"status": "Failure", "reason": "NotFound", "code": 404});
            let (status, body) = match stored.lock().unwrap().clone() {
                Some(lease) => (StatusCode::OK, lease),
                None => (StatusCode::NOT_FOUND, not_found.to_string().into_bytes()),
            };
            Ok::<_, Infallible>(Response::builder().status(status).body(Body::from(body)).unwrap())
        }
    };
    Client::new(tower::service_fn(answer), "default")
}

/// Starts a cache's election. The test stands in for its actor.
fn campaign(client: &Client, advertise: &str) -> (watch::Receiver<LeaseStatus>, watch::Sender<Eligibility>) {
    let (publish, lease_status) = watch::channel(LeaseStatus::default());
    let eligibility = watch::Sender::new(Eligibility { can_lead: true, as_of: Instant::now() });
    let address = LeaderAddress { advertise: advertise.parse().unwrap(), read_listen: None, pod: None };
    let mut election = Election::new(client, address, DURATION, publish, eligibility.subscribe());
    tokio::spawn(async move { election.campaign().await });
    (lease_status, eligibility)
}

#[tokio::test(start_paused = true)]
async fn a_busy_cache_keeps_its_lease_for_a_minute_and_then_lets_the_standby_lead() {
    let client = api_server();
    // The leader's actor never finishes its batch.
    let (leader, _busy) = campaign(&client, "127.0.0.1:1");
    sleep(POLL).await;
    let (standby, eligibility) = campaign(&client, "127.0.0.1:2");

    let mut terms = Vec::new();
    for _ in 1..=100 {
        eligibility.send_modify(|eligibility| eligibility.as_of = Instant::now());
        sleep(Duration::from_secs(1)).await;
        terms.push((leader.borrow().term(), standby.borrow().term()));
    }
    assert_eq!(terms[..60], [(Some(1), None); 60]);
    assert_eq!(terms[80..], [(None, Some(2)); 20]);
    assert!(terms.iter().all(|terms| !matches!(terms, (Some(_), Some(_)))), "{terms:?}");
}
