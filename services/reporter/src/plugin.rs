//! Follows one plugin: the handshake, and then its stream and polls side by side.

use std::{
    convert::Infallible,
    path::{Path, PathBuf},
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};
use tonic::Status;
use ullage_mesh::{Channel, Fatal, Mesh, Retry, causes, clip, long_lived};
use ullage_proto::{
    PLUGIN_TYPE, PLUGIN_VERSION,
    plugin::{Empty, reporter_plugin_client::ReporterPluginClient},
    registration::{InfoRequest, PluginInfo, RegistrationStatus, registration_client::RegistrationClient},
};

use crate::board::{Board, Voice};

const POLL: Duration = Duration::from_secs(5);
const MAX_BACKOFF: Duration = Duration::from_secs(5);
const MAX_REPORT_BYTES: usize = 256 << 10;
const MAX_NAME_BYTES: usize = 253;

type Client = ReporterPluginClient<Channel>;

/// Runs until it is dropped, or finds that the socket is some other type of plugin's.
pub(crate) async fn follow(mesh: Mesh, socket: PathBuf, board: Board) {
    let mut retry = Retry::new(format!("following the plugin at {}", socket.display()), MAX_BACKOFF);
    loop {
        let error = match register(&mesh, &socket).await {
            Ok(None) => return,
            Ok(Some((name, client))) => {
                let voice = board.voice(&name);
                let Err(status) = listen(&name, client, &voice, &mut retry).await;
                voice.fail(&causes(&status));
                causes(&status)
            }
            Err(error) => causes(&*error),
        };
        retry.failed(&error).await;
    }
}

async fn register(mesh: &Mesh, socket: &Path) -> Result<Option<(String, Client)>, Fatal> {
    let channel = mesh.unix_channel(socket);
    let mut registration = RegistrationClient::new(channel.clone());
    let info = registration.get_info(InfoRequest {}).await?.into_inner();
    if info.r#type != PLUGIN_TYPE {
        tracing::info!(socket = %socket.display(), kind = clip(&info.r#type), "leaving a plugin that is no {PLUGIN_TYPE}");
        return Ok(None);
    }
    let fault = fault_in(&info);
    let status =
        RegistrationStatus { plugin_registered: fault.is_none(), error: fault.clone().unwrap_or_default() };
    registration.notify_registration_status(status).await?;
    if let Some(fault) = fault {
        return Err(fault.into());
    }
    let channel =
        if info.endpoint.is_empty() { channel } else { mesh.unix_channel(Path::new(&info.endpoint)) };
    Ok(Some((clip(&info.name), Client::new(channel).max_decoding_message_size(MAX_REPORT_BYTES))))
}

fn fault_in(info: &PluginInfo) -> Option<String> {
    if !(1..=MAX_NAME_BYTES).contains(&info.name.len()) {
        return Some(format!("a plugin's name must have 1 to {MAX_NAME_BYTES} bytes"));
    }
    let is_compatible = info.supported_versions.iter().any(|version| version == PLUGIN_VERSION);
    (!is_compatible).then(|| format!("a plugin must support version {PLUGIN_VERSION}"))
}

/// Returns when a poll fails. Polls alone decide that a plugin is gone, because some never use their stream.
async fn listen(name: &str, client: Client, voice: &Voice, retry: &mut Retry) -> Result<Infallible, Status> {
    let (streamed, stream_ended) = (AtomicU64::new(0), Notify::new());
    let streaming = async {
        let mut client = client.clone();
        loop {
            if let Ok(response) = client.list_and_watch_report_content(long_lived(Empty {})).await {
                let mut reports = response.into_inner();
                while let Ok(Some(report)) = reports.message().await {
                    streamed.fetch_add(1, Ordering::Relaxed);
                    voice.report(&report);
                }
            }
            // The plugin may have died, and a poll finds out at once.
            stream_ended.notify_one();
            sleep(POLL).await;
        }
    };
    let polling = async {
        let (mut client, mut is_first) = (client.clone(), true);
        loop {
            let streamed_before = streamed.load(Ordering::Relaxed);
            let report = client.get_report_content(Empty {}).await?.into_inner();
            // What was streamed meanwhile may be newer than this answer.
            if streamed.load(Ordering::Relaxed) == streamed_before {
                voice.report(&report);
            }
            if std::mem::take(&mut is_first) {
                retry.succeeded();
                tracing::info!(plugin = name, "a plugin registered");
            }
            let _ = timeout(POLL, stream_ended.notified()).await;
        }
    };
    tokio::select! {
        result = polling => result,
        result = streaming => result,
    }
}
