//! Reporter plugins that behave well or badly on demand.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use serde_json::json;
use tokio::{net::UnixListener, sync::watch};
use tokio_stream::wrappers::{UnixListenerStream, WatchStream};
use tokio_util::sync::{CancellationToken, DropGuard};
use tonic::{Request, Response, Status, transport::Server};
use ullage_proto::{
    PLUGIN_TYPE, PLUGIN_VERSION,
    plugin::{
        Empty, FieldType, GetReportContentResponse, ReportContent, ReportField,
        reporter_plugin_server::{ReporterPlugin, ReporterPluginServer},
    },
    registration::{
        InfoRequest, PluginInfo, RegistrationStatus, RegistrationStatusResponse,
        registration_server::{Registration, RegistrationServer},
    },
};

/// How a [`Plugin`] behaves when it is called.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Conduct {
    /// The plugin answers polls, and streams each change.
    Prompt,
    /// The plugin answers polls, and its stream never sends so much as a header.
    Unstreaming,
    /// The plugin registers, and then never answers.
    Hung,
    /// The plugin streams a new value for the label `flood` as fast as that is read.
    Flooding,
    /// The plugin supports no version that a reporter does.
    Incompatible,
}

/// A plugin in this process. Dropping it removes its socket.
pub struct Plugin {
    served: Arc<Served>,
    socket: PathBuf,
    _stop: DropGuard,
}

struct Served {
    name: String,
    conduct: Conduct,
    content: watch::Sender<Vec<ReportContent>>,
    verdict: watch::Sender<Option<RegistrationStatus>>,
}

/// A field such as `Status.Resources`, whose value is whatever text is given.
pub fn field(label: &str, json: impl ToString) -> ReportField {
    let (part, name) = label.split_once('.').unwrap_or(("", label));
    let field_type = FieldType::from_str_name(part).unwrap_or_default().into();
    ReportField { field_type, field_name: name.into(), value: json.to_string().into() }
}

impl Plugin {
    /// Serves `NAME.sock` in `dir`, with an empty report.
    pub fn start(dir: &Path, name: &str, conduct: Conduct) -> io::Result<Self> {
        std::fs::create_dir_all(dir)?;
        let socket = dir.join(format!("{name}.sock"));
        let incoming = UnixListenerStream::new(UnixListener::bind(&socket)?);
        let (content, verdict) = Default::default();
        let served = Arc::new(Served { name: name.into(), conduct, content, verdict });
        let server = Server::builder()
            .add_service(RegistrationServer::from_arc(served.clone()))
            .add_service(ReporterPluginServer::from_arc(served.clone()));
        let stop = CancellationToken::new();
        tokio::spawn(server.serve_with_incoming_shutdown(incoming, stop.clone().cancelled_owned()));
        Ok(Self { served, socket, _stop: stop.drop_guard() })
    }

    /// Replaces its report.
    pub fn report(&self, content: Vec<ReportContent>) {
        self.served.content.send_replace(content);
    }

    /// Replaces its report with fields of the CustomNodeResource.
    pub fn report_cnr(&self, fields: impl Into<Vec<ReportField>>) {
        self.report(vec![ReportContent::for_cnr(fields.into())]);
    }

    /// The registration status that a reporter last sent to the plugin.
    pub fn verdict(&self) -> Option<RegistrationStatus> {
        self.served.verdict.borrow().clone()
    }
}

impl Drop for Plugin {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.socket);
    }
}

type Reply<T> = Result<Response<T>, Status>;

fn response(content: Vec<ReportContent>) -> GetReportContentResponse {
    GetReportContentResponse { content, traceparent: String::new() }
}

fn flood() -> GetReportContentResponse {
    let labels = json!({"flood": fastrand::u64(..).to_string()});
    response(vec![ReportContent::for_cnr(vec![field("Metadata.Labels", labels)])])
}

#[tonic::async_trait]
impl Registration for Served {
    async fn get_info(&self, _: Request<InfoRequest>) -> Reply<PluginInfo> {
        let version = if self.conduct == Conduct::Incompatible { "v0" } else { PLUGIN_VERSION };
        let r#type = PLUGIN_TYPE.into();
        let name = self.name.clone();
        Ok(Response::new(PluginInfo {
            r#type,
            name,
            endpoint: String::new(),
            supported_versions: vec![version.into()],
        }))
    }

    async fn notify_registration_status(
        &self,
        status: Request<RegistrationStatus>,
    ) -> Reply<RegistrationStatusResponse> {
        self.verdict.send_replace(Some(status.into_inner()));
        Ok(Response::new(RegistrationStatusResponse {}))
    }
}

#[tonic::async_trait]
impl ReporterPlugin for Served {
    type ListAndWatchReportContentStream = BoxStream<'static, Result<GetReportContentResponse, Status>>;

    async fn get_report_content(&self, _: Request<Empty>) -> Reply<GetReportContentResponse> {
        match self.conduct {
            Conduct::Hung => std::future::pending().await,
            Conduct::Flooding => Ok(Response::new(flood())),
            _ => Ok(Response::new(response(self.content.borrow().clone()))),
        }
    }

    async fn list_and_watch_report_content(
        &self,
        _: Request<Empty>,
    ) -> Reply<Self::ListAndWatchReportContentStream> {
        let reports = match self.conduct {
            Conduct::Hung | Conduct::Unstreaming => std::future::pending().await,
            Conduct::Flooding => stream::repeat_with(flood).boxed(),
            _ => WatchStream::new(self.content.subscribe()).map(response).boxed(),
        };
        Ok(Response::new(reports.map(Ok).boxed()))
    }
}
