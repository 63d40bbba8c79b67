//! The gRPC APIs: the reporter plugin, and the offer's terms.

use tokio::sync::watch;
use tonic::{Request, Response, Status};
use ullage_mesh::{Mesh, ResponseStream, latest_values};
use ullage_proto::{
    PLUGIN_TYPE, PLUGIN_VERSION,
    plugin::{Empty, GetReportContentResponse, reporter_plugin_server::ReporterPlugin},
    reclaimer::{GetOfferRequest, GetOfferResponse, reclaimer_service_server::ReclaimerService},
    registration::{
        InfoRequest, PluginInfo, RegistrationStatus, RegistrationStatusResponse,
        registration_server::Registration,
    },
};

use crate::PLUGIN_NAME;

type Reply<T> = Result<Response<T>, Status>;

#[derive(Clone)]
pub(crate) struct Service {
    pub(crate) mesh: Mesh,
    pub(crate) offer: watch::Receiver<GetOfferResponse>,
    pub(crate) report: watch::Receiver<Option<GetReportContentResponse>>,
}

#[tonic::async_trait]
impl Registration for Service {
    async fn get_info(&self, _: Request<InfoRequest>) -> Reply<PluginInfo> {
        Ok(Response::new(PluginInfo {
            r#type: PLUGIN_TYPE.into(),
            name: PLUGIN_NAME.into(),
            endpoint: String::new(),
            supported_versions: vec![PLUGIN_VERSION.into()],
        }))
    }

    async fn notify_registration_status(
        &self,
        request: Request<RegistrationStatus>,
    ) -> Reply<RegistrationStatusResponse> {
        match request.into_inner() {
            RegistrationStatus { plugin_registered: true, .. } => {
                tracing::info!("registered with the reporter")
            }
            RegistrationStatus { error, .. } => {
                tracing::warn!(error = ullage_mesh::clip(&error), "the reporter refused this plugin")
            }
        }
        Ok(Response::new(RegistrationStatusResponse {}))
    }
}

#[tonic::async_trait]
impl ReporterPlugin for Service {
    type ListAndWatchReportContentStream = ResponseStream<GetReportContentResponse>;

    async fn get_report_content(&self, _: Request<Empty>) -> Reply<GetReportContentResponse> {
        Ok(Response::new(self.report.borrow().clone().unwrap_or_default()))
    }

    async fn list_and_watch_report_content(
        &self,
        _: Request<Empty>,
    ) -> Reply<Self::ListAndWatchReportContentStream> {
        Ok(self.mesh.respond(latest_values(self.report.clone())))
    }
}

#[tonic::async_trait]
impl ReclaimerService for Service {
    async fn get_offer(&self, _: Request<GetOfferRequest>) -> Reply<GetOfferResponse> {
        Ok(Response::new(self.offer.borrow().clone()))
    }
}
