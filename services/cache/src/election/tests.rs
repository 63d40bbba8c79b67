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
fn campaign(client: &Client, advertise: &str) -> (watch::Receiver<Standing>, watch::Sender<Fitness>) {
    let (publish, standing) = watch::channel(Standing::default());
    let fitness = watch::Sender::new(Fitness { can_lead: true, as_of: Instant::now() });
    let whereabouts = Whereabouts { advertise: advertise.parse().unwrap(), read_listen: None, pod: None };
    let mut election = Election::new(client, whereabouts, DURATION, publish, fitness.subscribe());
    tokio::spawn(async move { election.campaign().await });
    (standing, fitness)
}

#[tokio::test(start_paused = true)]
async fn a_busy_cache_keeps_its_lease_for_a_minute_and_then_lets_the_standby_lead() {
    let client = api_server();
    // The leader's actor never finishes its batch.
    let (leader, _busy) = campaign(&client, "127.0.0.1:1");
    sleep(POLL).await;
    let (standby, fitness) = campaign(&client, "127.0.0.1:2");

    let mut terms = Vec::new();
    for _ in 1..=100 {
        fitness.send_modify(|fitness| fitness.as_of = Instant::now());
        sleep(Duration::from_secs(1)).await;
        terms.push((leader.borrow().term(), standby.borrow().term()));
    }
    assert_eq!(terms[..60], [(Some(1), None); 60]);
    assert_eq!(terms[80..], [(None, Some(2)); 20]);
    assert!(terms.iter().all(|terms| !matches!(terms, (Some(_), Some(_)))), "{terms:?}");
}
