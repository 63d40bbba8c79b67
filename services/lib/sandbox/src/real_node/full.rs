//! A one-node cluster with all that a Helm chart takes for granted.

use std::{path::Path, process::Command};

use serde_json::json;

use super::{
    ADDRESS, RealNode, import_image, require_isolation,
    tools::{Tools, on_path},
    write,
};
use crate::{
    binaries::Program,
    control_plane::ControlPlane,
    error::Error,
    process::Process,
    sandbox::{Options, Sandbox},
};

/// Controllers, kube-scheduler, service accounts, Services, DNS and port-forwarding, beside a [`RealNode`].
#[derive(Debug)]
#[must_use = "the node, kube-proxy and DNS are killed when this is dropped"]
pub struct FullCluster {
    _node: RealNode,
    _network: [Process; 2],
}

impl FullCluster {
    /// Also needs `iptables` and `coredns` on `PATH`.
    pub async fn start(node_name: &str) -> Result<(Sandbox, Self), Error> {
        require_isolation()?;
        on_path("iptables", "iptables")?;
        let coredns = on_path("coredns", "conda-forge's coredns")?;
        let mut plane = ControlPlane::new()?;
        plane.serves_pods = true;
        let sandbox =
            Sandbox::start_on(plane, Options { controller_manager: true, kube_scheduler: true }).await?;

        // The API server shows the kubelet its own certificate, which nobody else has.
        let authentication = json!({"x509": {"clientCAFile": sandbox.plane.credentials.serving_cert}});
        let settings = [
            ("authentication", authentication),
            ("authorization", json!({"mode": "AlwaysAllow"})),
            ("clusterDNS", json!([ADDRESS])),
            ("clusterDomain", json!("cluster.local")),
        ];
        let node = RealNode::start(&sandbox, node_name, settings).await?;

        let mut proxy = Command::new(sandbox.plane.locate(Program::Proxy).await?);
        proxy.arg("--kubeconfig").arg(sandbox.kubeconfig()).args(["--hostname-override", node_name]);
        // Each zero leaves alone a setting of the whole machine.
        proxy.args(["--oom-score-adj=0", "--conntrack-max-per-core=0"]);
        proxy.args(["--conntrack-tcp-timeout-established=0", "--conntrack-tcp-timeout-close-wait=0"]);

        let corefile = sandbox.dir().join("Corefile");
        let kubeconfig = sandbox.kubeconfig().display();
        write(
            &corefile,
            format!(". {{\nbind {ADDRESS}\nkubernetes cluster.local {{\nkubeconfig {kubeconfig}\n}}\n}}\n"),
        )?;
        let mut dns = Command::new(coredns);
        dns.arg("-conf").arg(corefile);
        let network = [sandbox.spawn("kube-proxy", proxy)?, sandbox.spawn("coredns", dns)?];
        Ok((sandbox, Self { _node: node, _network: network }))
    }

    /// Gives the node an image in the format of `docker save`.
    pub async fn import_image(&self, sandbox: &Sandbox, archive: &Path) -> Result<(), Error> {
        import_image(sandbox, &Tools::find()?, archive).await
    }
}
