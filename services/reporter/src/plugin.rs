//! Follows one socket: the handshake, and then the plugin's stream and polls side by side.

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
    board::{Board, Voice},
    pace::Pace,
    shape::names,
};

const POLL: Duration = Duration::from_secs(5);
const MAX_BACKOFF: Duration = Duration::from_secs(5);
const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(5);
const CHANGE_BURST: u32 = 10;
/// A stream that passes either of these within a second is closed for [`POLL`], and polled each second.
const MAX_STREAMED_REPORTS: usize = 100;
const MAX_STREAMED_BYTES: usize = 8 << 20;
const SECOND: Duration = Duration::from_secs(1);

/// Runs until it is dropped, or finds that the socket is some other type of plugin's.
pub(crate) async fn follow(mesh: Mesh, socket: PathBuf, board: Board) {
    let mut retry = Retry::new(format!("following the plugin at {}", socket.display()), MAX_BACKOFF);
    // It is listed under its path until it has given a name.
    let mut voice = board.voice(&clip(&socket.display().to_string()), PluginOrigin::Socket);
    loop {
        let error = match introduce(&mesh, &socket).await {
            Ok(None) => return,
            Ok(Some((info, mut registration))) => {
                if voice.name() != info.name {
                    voice = board.voice(&info.name, PluginOrigin::Socket);
                }
                let endpoint = if info.endpoint.is_empty() {
                    &socket
                } else {
                    Path::new(info.endpoint.trim_start_matches("unix://"))
                };
                let link = Link::new(mesh.unix_channel(endpoint), &voice);
                // A plugin that does not care to be told is followed all the same.
                let telling = async {
                    let _ = registration.notify_registration_status(verdict(None)).await;
                    std::future::pending().await
                };
                let Err(status) = tokio::select! {
                    biased;
                    result = link.listen(&mut retry) => result,
                    result = telling => result,
                };
                format!("{}: {}", endpoint.display(), causes(&status))
            }
            Err(error) => format!("it has not registered: {}", causes(&*error)),
        };
        voice.fail(&error);
        retry.failed(&error).await;
    }
}

async fn introduce(
    mesh: &Mesh,
    socket: &Path,
) -> Result<Option<(PluginInfo, RegistrationClient<Channel>)>, Fatal> {
    let mut registration = RegistrationClient::new(mesh.unix_channel(socket));
    let info = timeout(HANDSHAKE_DEADLINE, registration.get_info(InfoRequest {})).await;
    let info =
        info.map_err(|_| format!("GetInfo got no answer within {HANDSHAKE_DEADLINE:?}"))??.into_inner();
    if !info.r#type.eq_ignore_ascii_case(PLUGIN_TYPE) {
        tracing::info!(socket = %socket.display(), kind = clip(&info.r#type), "leaving a plugin that is no {PLUGIN_TYPE}");
        return Ok(None);
    }
    let fault = match names::plugin(&info.name) {
        Err(why) => format!("a plugin's name {why}"),
        Ok(()) if info.r#type != PLUGIN_TYPE => format!("the type must be spelled {PLUGIN_TYPE}"),
        Ok(()) if info.supported_versions.iter().any(|version| version == PLUGIN_VERSION) => {
            return Ok(Some((info, registration)));
        }
        Ok(()) => format!("a plugin must support version {PLUGIN_VERSION}"),
    };
    let _ = registration.notify_registration_status(verdict(Some(&fault))).await;
    Err(fault.into())
}

fn verdict(fault: Option<&str>) -> RegistrationStatus {
    RegistrationStatus { plugin_registered: fault.is_none(), error: fault.unwrap_or_default().into() }
}

/// A registered plugin.
struct Link<'a> {
    client: ReporterPluginClient<Channel>,
    voice: &'a Voice,
    /// Only the latest word waits for its turn.
    latest: watch::Sender<Option<Result<Report, String>>>,
    /// Its stream is open and has sent a report.
    streamed: watch::Sender<bool>,
    poll_now: Notify,
}

impl<'a> Link<'a> {
    fn new(channel: Channel, voice: &'a Voice) -> Self {
        let (latest, streamed) = Default::default();
        Self { client: ReporterPluginClient::new(channel), voice, latest, streamed, poll_now: Notify::new() }
    }

    /// Returns when the plugin cannot be reached.
    async fn listen(&self, retry: &mut Retry) -> Result<Infallible, Status> {
        tokio::select! {
            biased;
            never = self.pass_on() => match never {},
            never = self.stream() => match never {},
            status = self.poll(retry) => Err(status),
        }
    }

    /// Puts reports on the board, at a pace that leaves the API server and the other plugins in peace.
    async fn pass_on(&self) -> Infallible {
        let (mut latest, mut pace, mut previous) = (self.latest.subscribe(), Pace::new(CHANGE_BURST), None);
        loop {
            let _ = latest.changed().await;
            let word = latest.borrow_and_update().clone();
            match word {
                Some(Ok(report)) => {
                    self.voice.report(&report);
                    if previous.as_ref() != Some(&report.content) {
                        previous = Some(report.content);
                        pace.take();
                    }
                }
                Some(Err(error)) => self.voice.fail(&error),
                None => {}
            }
            sleep(pace.delay()).await;
        }
    }

    /// Polls decide whether a plugin is there, because some never use their stream.
    async fn poll(&self, retry: &mut Retry) -> Status {
        let (mut client, mut streamed, mut is_first) = (self.client.clone(), self.streamed.subscribe(), true);
        loop {
            streamed.mark_unchanged();
            let answer = client.get_report_content(Empty {}).await;
            // What was streamed meanwhile may be newer than this answer.
            let is_overtaken = streamed.has_changed().unwrap_or(false) && *streamed.borrow();
            let pause = match answer {
                Err(status) if status.code() == Code::Unavailable => return status,
                Err(status) if status.code() != Code::Unimplemented || !*streamed.borrow() => {
                    self.latest.send_replace(Some(Err(causes(&status))));
                    retry.failed(&causes(&status))
                }
                answer => {
                    if let (Ok(report), false) = (answer, is_overtaken) {
                        self.latest.send_replace(Some(Ok(report.into_inner())));
                    }
                    retry.succeeded();
                    if std::mem::take(&mut is_first) {
                        tracing::info!(plugin = self.voice.name(), "a plugin registered");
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
            let is_flood = match client.list_and_watch_report_content(long_lived(Empty {})).await {
                Ok(reports) => self.read(reports.into_inner()).await,
                Err(_) => false,
            };
            self.streamed.send_replace(false);
            // The plugin may have died, and a poll finds out at once.
            self.poll_now.notify_one();
            if is_flood {
                self.voice
                    .note("it streams more than 100 reports or 8 MiB a second, so it is polled instead");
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

    /// Reads until the stream ends or floods, and says whether it flooded.
    async fn read(&self, mut reports: Streaming<Report>) -> bool {
        let (mut second, mut count, mut bytes) = (Instant::now(), 0, 0);
        loop {
            let report = match reports.message().await {
                Ok(Some(report)) => report,
                Err(status) if status.code() == Code::OutOfRange => {
                    self.voice.note(&format!("its stream was closed: {}", status.message()));
                    return false;
                }
                Ok(None) | Err(_) => return false,
            };
            if second.elapsed() >= SECOND {
                (second, count, bytes) = (Instant::now(), 0, 0);
            }
            (count, bytes) = (count + 1, bytes + report.encoded_len());
            self.streamed.send_replace(true);
            self.latest.send_replace(Some(Ok(report)));
            if count > MAX_STREAMED_REPORTS || bytes > MAX_STREAMED_BYTES {
                return true;
            }
        }
    }
}
