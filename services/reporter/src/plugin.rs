//! Follows one plugin's socket: the registration handshake, and then the plugin's stream and polls side by side.

use std::{
    convert::Infallible,
    path::{Path, PathBuf},
    time::Duration,
};

use prost::Message;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, timeout},
};
use tonic::{Code, Status, Streaming};
use ullage_mesh::{Channel, Fatal, Mesh, Retry, causes, clip, long_lived};
use ullage_proto::{
    PLUGIN_TYPE, PLUGIN_VERSION,
    plugin::{Empty, GetReportContentResponse as Report, reporter_plugin_client::ReporterPluginClient},
    registration::{InfoRequest, PluginInfo, RegistrationStatus, registration_client::RegistrationClient},
    reporter::PluginOrigin,
};

use crate::{
    rate_limit::RateLimiter,
    schema::names,
    store::{PluginSession, ReportStore},
};

const POLL: Duration = Duration::from_secs(5);
const MAX_BACKOFF: Duration = Duration::from_secs(5);
const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(5);
const CHANGE_BURST: u32 = 10;
/// A stream that exceeds either of these within a second is closed for [`POLL`], and the plugin is polled each
/// second.
const MAX_STREAMED_REPORTS: usize = 100;
const MAX_STREAMED_BYTES: usize = 8 << 20;
const SECOND: Duration = Duration::from_secs(1);

/// Runs until it is dropped, or finds that the socket is some other type of plugin's.
pub(crate) async fn follow(mesh: Mesh, socket: PathBuf, store: ReportStore) {
    let mut retry = Retry::new(format!("following the plugin at {}", socket.display()), MAX_BACKOFF);
    // The plugin is listed under its path until it has given a name.
    let mut session = store.session(&clip(&socket.display().to_string()), PluginOrigin::Socket);
    loop {
        let error = match handshake(&mesh, &socket).await {
            Ok(None) => return,
            Ok(Some((info, mut registration))) => {
                if session.name() != info.name {
                    session = store.session(&info.name, PluginOrigin::Socket);
                }
                let endpoint = if info.endpoint.is_empty() {
                    &socket
                } else {
                    Path::new(info.endpoint.trim_start_matches("unix://"))
                };
                let connection = Connection::new(mesh.unix_channel(endpoint), &session);
                // A plugin that fails or ignores this call is followed all the same.
                let notifying = async {
                    let _ = registration.notify_registration_status(registration_status(None)).await;
                    std::future::pending().await
                };
                let Err(status) = tokio::select! {
                    biased;
                    result = connection.listen(&mut retry) => result,
                    result = notifying => result,
                };
                format!("{}: {}", endpoint.display(), causes(&status))
            }
            Err(error) => format!("the plugin has not registered: {}", causes(&*error)),
        };
        session.fail(&error);
        retry.failed(&error).await;
    }
}

async fn handshake(
    mesh: &Mesh,
    socket: &Path,
) -> Result<Option<(PluginInfo, RegistrationClient<Channel>)>, Fatal> {
    let mut registration = RegistrationClient::new(mesh.unix_channel(socket));
    let info = timeout(HANDSHAKE_DEADLINE, registration.get_info(InfoRequest {})).await;
    let info =
        info.map_err(|_| format!("GetInfo got no answer within {HANDSHAKE_DEADLINE:?}"))??.into_inner();
    if !info.r#type.eq_ignore_ascii_case(PLUGIN_TYPE) {
        tracing::info!(socket = %socket.display(), kind = clip(&info.r#type), "ignoring a plugin that is not a {PLUGIN_TYPE}");
        return Ok(None);
    }
    let error = match names::plugin(&info.name) {
        Err(why) => format!("a plugin's name {why}"),
        Ok(()) if info.r#type != PLUGIN_TYPE => format!("the type must be spelled {PLUGIN_TYPE}"),
        Ok(()) if info.supported_versions.iter().any(|version| version == PLUGIN_VERSION) => {
            return Ok(Some((info, registration)));
        }
        Ok(()) => format!("a plugin must support version {PLUGIN_VERSION}"),
    };
    let _ = registration.notify_registration_status(registration_status(Some(&error))).await;
    Err(error.into())
}

fn registration_status(error: Option<&str>) -> RegistrationStatus {
    RegistrationStatus { plugin_registered: error.is_none(), error: error.unwrap_or_default().into() }
}

/// The connection to a registered plugin.
struct Connection<'a> {
    client: ReporterPluginClient<Channel>,
    session: &'a PluginSession,
    /// The latest report or error. Earlier ones that the rate limit has delayed are dropped.
    latest: watch::Sender<Option<Result<Report, String>>>,
    /// The plugin's stream is open and has sent a report.
    streamed: watch::Sender<bool>,
    poll_now: Notify,
}

impl<'a> Connection<'a> {
    fn new(channel: Channel, session: &'a PluginSession) -> Self {
        let (latest, streamed) = Default::default();
        Self {
            client: ReporterPluginClient::new(channel),
            session,
            latest,
            streamed,
            poll_now: Notify::new(),
        }
    }

    /// Returns when the plugin cannot be reached.
    async fn listen(&self, retry: &mut Retry) -> Result<Infallible, Status> {
        tokio::select! {
            biased;
            never = self.forward() => match never {},
            never = self.stream() => match never {},
            status = self.poll(retry) => Err(status),
        }
    }

    /// Forwards reports to the store, with a rate limit that protects the API server and the other plugins.
    async fn forward(&self) -> Infallible {
        let mut latest = self.latest.subscribe();
        let mut limiter = RateLimiter::new(CHANGE_BURST);
        let mut previous = None;
        loop {
            let _ = latest.changed().await;
            let result = latest.borrow_and_update().clone();
            match result {
                Some(Ok(report)) => {
                    self.session.report(&report);
                    if previous.as_ref() != Some(&report.content) {
                        previous = Some(report.content);
                        limiter.take();
                    }
                }
                Some(Err(error)) => self.session.fail(&error),
                None => {}
            }
            sleep(limiter.delay()).await;
        }
    }

    /// Polls decide whether a plugin is live, because some plugins never use their stream.
    async fn poll(&self, retry: &mut Retry) -> Status {
        let mut client = self.client.clone();
        let mut streamed = self.streamed.subscribe();
        let mut is_first = true;
        loop {
            streamed.mark_unchanged();
            let answer = client.get_report_content(Empty {}).await;
            // What was streamed meanwhile may be newer than this answer.
            let is_outdated = streamed.has_changed().unwrap_or(false) && *streamed.borrow();
            let pause = match answer {
                Err(status) if status.code() == Code::Unavailable => return status,
                Err(status) if status.code() != Code::Unimplemented || !*streamed.borrow() => {
                    self.latest.send_replace(Some(Err(causes(&status))));
                    retry.failed(&causes(&status))
                }
                answer => {
                    if !is_outdated && let Ok(report) = answer {
                        self.latest.send_replace(Some(Ok(report.into_inner())));
                    }
                    retry.succeeded();
                    if is_first {
                        is_first = false;
                        tracing::info!(plugin = self.session.name(), "a plugin registered");
                    }
                    sleep(POLL)
                }
            };
            let _ = timeout(pause.deadline().duration_since(Instant::now()), self.poll_now.notified()).await;
        }
    }

    async fn stream(&self) -> Infallible {
        let mut client = self.client.clone();
        let mut pauses = Retry::new("", POLL);
        loop {
            let opened = Instant::now();
            let exceeded = match client.list_and_watch_report_content(long_lived(Empty {})).await {
                Ok(reports) => self.read(reports.into_inner()).await,
                Err(_) => None,
            };
            self.streamed.send_replace(false);
            // The plugin may have died, and a poll finds out at once.
            self.poll_now.notify_one();
            if let Some(limit) = exceeded {
                self.session
                    .warn(&format!("the plugin streams more than {limit} a second, so it is polled instead"));
                for _ in 0..POLL.as_secs() {
                    sleep(SECOND).await;
                    self.poll_now.notify_one();
                }
            } else {
                if opened.elapsed() > POLL {
                    pauses.succeeded();
                }
                pauses.pause().await;
            }
        }
    }

    /// Reads until the stream ends. If it exceeds a rate limit first, returns that limit as text.
    async fn read(&self, mut reports: Streaming<Report>) -> Option<String> {
        let mut second = Instant::now();
        let mut count = 0;
        let mut bytes = 0;
        loop {
            let report = match reports.message().await {
                Ok(Some(report)) => report,
                Err(status) if status.code() == Code::OutOfRange => {
                    self.session.warn(&format!("the plugin's stream was closed: {}", status.message()));
                    return None;
                }
                Ok(None) | Err(_) => return None,
            };
            if second.elapsed() >= SECOND {
                second = Instant::now();
                count = 0;
                bytes = 0;
            }
            count += 1;
            bytes += report.encoded_len();
            self.streamed.send_replace(true);
            self.latest.send_replace(Some(Ok(report)));
            if count > MAX_STREAMED_REPORTS {
                return Some(format!("{MAX_STREAMED_REPORTS} reports"));
            }
            if bytes > MAX_STREAMED_BYTES {
                return Some(format!("{} MiB", MAX_STREAMED_BYTES >> 20));
            }
        }
    }
}
