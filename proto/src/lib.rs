//! Ullage's protobuf APIs. The .proto files beside this crate are the reference.

/// Every file's descriptor, encoded for gRPC reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// Every method, as `package.Service/Method`.
pub const METHODS: &[&str] = include!(concat!(env!("OUT_DIR"), "/methods.rs"));

macro_rules! packages {
    ($($module:ident = $package:tt,)*) => {$(
        #[doc = concat!("The `", $package, "` package.")]
        #[allow(missing_docs, clippy::doc_lazy_continuation, clippy::large_enum_variant)]
        pub mod $module {
            tonic::include_proto!($package);
        }
    )*};
}

packages! {
    cache = "ullage.cache.v1",
    informer = "ullage.informer.v1",
    plugin = "reporterplugin.v1alpha1",
    pod_resources = "v1",
    reclaimer = "ullage.reclaimer.v1",
    registration = "pluginregistration",
    reporter = "ullage.reporter.v1",
}

/// The type that a reporter plugin gives when it registers.
pub const PLUGIN_TYPE: &str = "ReporterPlugin";

/// The version of the plugin API in [`plugin`].
pub const PLUGIN_VERSION: &str = "v1alpha1";

impl plugin::ReportContent {
    /// Content for the node's CustomNodeResource.
    pub fn for_cnr(field: Vec<plugin::ReportField>) -> Self {
        let [group, version, kind] =
            ["node.katalyst.kubewharf.io", "v1alpha1", "CustomNodeResource"].map(Into::into);
        Self { group_version_kind: Some(plugin::GroupVersionKind { group, version, kind }), field }
    }
}
