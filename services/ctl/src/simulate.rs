//! `ullage simulate`: runs the cache's and the scheduler's own code on a copy of a cluster.
//!
//! ```text
//! files ──manifest──▶ objects ──workload──▶ pods ──admission──▶ WhatIf ──forecast──▶ placements
//! ```

mod admission;
mod live;
mod manifest;
mod report;
#[cfg(test)]
mod tests;
mod workload;

use std::{collections::BTreeSet, path::PathBuf};

use anyhow::{Result, bail, ensure};
use serde_json::Value;
use ullage_cache::WhatIf;
use ullage_k8s::{Pod, annotations};
use ullage_model::{Cluster, Name};

use self::{admission::Admission, manifest::Object, report::Report, workload::Workload};
use crate::{
    output::{Output, counted},
    shortage::SchedulerArgs,
    target::{self, Target},
};

const MAX_PODS: usize = 10_000;

/// The flags of `ullage simulate`.
#[derive(Clone, Debug, clap::Args)]
pub struct SimulateArgs {
    /// YAML or JSON with pods, Deployments, StatefulSets, Jobs and PodGroups, or - for standard input
    #[arg(short, long, env = "ULLAGE_FILENAME", value_name = "FILE", required = true, num_args = 1..)]
    filename: Vec<PathBuf>,
    /// Work offline, on the output of `kubectl get nodes,pods,... -A -o yaml` or `-o json`. May be repeated
    #[arg(long, env = "ULLAGE_CLUSTER", value_name = "FILE")]
    cluster: Vec<PathBuf>,
    /// The namespace of objects that name none [default: the context's, or offline `default`]
    #[arg(short, long, env = "ULLAGE_NAMESPACE", value_name = "NAME", value_parser = target::namespace)]
    namespace: Option<String>,
    /// Offline: the schedulerNames that Ullage answers to
    #[arg(
        long,
        env = "ULLAGE_SCHEDULER_NAME",
        value_name = "NAME",
        default_value = "ullage",
        value_delimiter = ','
    )]
    scheduler_name: Vec<Name>,
    #[command(flatten)]
    scheduler_args: SchedulerArgs,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    target: Target,
}

pub(crate) async fn run(args: SimulateArgs) -> Result<()> {
    let read = |paths: &[PathBuf]| paths.iter().map(|path| manifest::read(path)).collect::<Result<Vec<_>>>();
    let mut manifests = Manifests::new(read(&args.filename)?.into_iter().flatten())?;
    let (mut simulated, settings) = if args.cluster.is_empty() {
        let kubernetes = args.target.kubernetes().await?;
        let mut cache = args.target.connect(kubernetes.as_ref()).await?;
        let usual = kubernetes.as_ref().map_or("default", kube::Client::default_namespace);
        let names = cache.status.scheduler_names.iter().map(Name::from).collect();
        let mut simulated =
            SimulatedCluster::new(cache.snapshot().await?, names, args.namespace.as_deref().unwrap_or(usual));
        match &kubernetes {
            Some(client) => live::complete(&mut simulated, &manifests.workloads, client).await?,
            None => simulated
                .note("without --kubeconfig, classes, PodGroups and volumes come only from the files".into()),
        }
        (simulated, cache.status.settings)
    } else {
        let namespace = args.namespace.as_deref().unwrap_or("default");
        let mut simulated = SimulatedCluster::new(Cluster::default(), args.scheduler_name, namespace);
        read(&args.cluster)?.into_iter().flatten().try_for_each(|object| simulated.add(object).map(drop))?;
        ensure!(
            simulated.what_if.cluster().node_count() > 0,
            "--cluster has no Node; include `kubectl get nodes -o yaml`"
        );
        (simulated, None)
    };
    let mut scheduler = args.scheduler_args.scheduler(settings, &mut manifests.notes)?;
    args.output.print(&manifests.simulate(&mut simulated, &mut scheduler.engine)?)
}

/// What the files ask for.
struct Manifests {
    workloads: Vec<Workload>,
    others: Vec<Object>,
    notes: Vec<String>,
}

impl Manifests {
    fn new(objects: impl Iterator<Item = Object>) -> Result<Self> {
        let (mut manifests, mut pods) =
            (Self { workloads: Vec::new(), others: Vec::new(), notes: Vec::new() }, 0);
        for object in objects {
            if !Workload::is_workload(&object) {
                manifests.others.push(object);
                continue;
            }
            let workload = Workload::new(object, &mut manifests.notes)?;
            pods += workload.count;
            if pods > MAX_PODS {
                return Err(workload
                    .object
                    .error_at("", &format!("the files ask for more than {MAX_PODS} pods")));
            }
            manifests.workloads.push(workload);
        }
        if manifests.workloads.is_empty() {
            let found = manifests
                .others
                .first()
                .map(|object| format!("; they begin with {:?}", ullage_mesh::clip(&object.title())));
            bail!("the files have no {}{}", workload::KINDS, found.unwrap_or_default());
        }
        Ok(manifests)
    }

    fn simulate(
        mut self,
        simulated: &mut SimulatedCluster,
        engine: &mut ullage_engine::Engine,
    ) -> Result<Report> {
        simulated.notes.extend(self.notes);
        // They need their classes.
        self.others.sort_by_key(Object::is_claim);
        for object in self.others {
            let title = object.title();
            if !simulated.add(object)? {
                simulated
                    .note(format!("{title} was skipped: it has no pods that this command knows how to make"));
            }
        }
        let mut uids = Vec::new();
        for workload in &self.workloads {
            simulated.create(workload, &mut uids)?;
        }
        Ok(Report::new(&mut simulated.what_if, &uids, engine, std::mem::take(&mut simulated.notes)))
    }
}

/// The copy of the cluster.
struct SimulatedCluster {
    what_if: WhatIf,
    admission: Admission,
    scheduler_names: Vec<Name>,
    namespace: String,
    /// `NAMESPACE/NAME` of each pod that was made.
    made: BTreeSet<String>,
    /// The same of the groups that those pods name.
    groups: BTreeSet<String>,
    notes: Vec<String>,
}

impl SimulatedCluster {
    fn new(cluster: Cluster, scheduler_names: Vec<Name>, namespace: &str) -> Self {
        let (admission, made, groups, notes) = Default::default();
        let what_if = WhatIf::new(cluster, scheduler_names.clone());
        Self { what_if, admission, scheduler_names, namespace: namespace.into(), made, groups, notes }
    }

    fn note(&mut self, note: String) {
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }

    /// Returns whether it bears on scheduling.
    fn add(&mut self, mut object: Object) -> Result<bool> {
        if !self.what_if.kinds().any(|kind| object.is(&kind.api_version, &kind.kind)) {
            return Ok(false);
        }
        object.normalize()?;
        // A dump is older than any Lease lasts, so its offers are taken as they are.
        if let Some(Value::Object(all)) = object.value.pointer_mut("/metadata/annotations") {
            all.remove(annotations::LEASE);
        }
        if object.value["metadata"]["uid"].is_null() {
            if object.is_claim() {
                return self
                    .claim(object.value.clone())
                    .map(|()| true)
                    .map_err(|why| object.error_at("", &why));
            }
            if object.is("v1", "Pod") {
                workload::check_pod(&object, &mut self.notes)?;
            }
            self.admission
                .admit(&mut object.value, &self.namespace)
                .map_err(|(at, why)| object.error_at(at, &why))?;
        }
        self.admission.learn(&object.value);
        self.what_if.add(&object.value).map_err(|why| object.error_at("", &why))
    }

    /// Makes a claim. One that exists keeps its volume, as it would if the file were applied.
    fn claim(&mut self, mut claim: Value) -> Result<(), String> {
        self.admission
            .admit(&mut claim, &self.namespace)
            .map_err(|(at, why)| format!("{}: {why}", &at[1..]))?;
        if self.admission.has_claim(&claim) {
            return Ok(());
        }
        if let Some(volume) = self.admission.provision(&mut claim) {
            let class = &claim["spec"]["storageClassName"];
            self.note(format!(
                "new volumes of {class} are taken to reach every node, but its provisioner decides that"
            ));
            self.what_if.add(&volume)?;
        }
        self.admission.learn(&claim);
        self.what_if.add(&claim).map(drop)
    }

    /// `group` is `NAMESPACE/NAME`.
    fn note_members(&mut self, group: &str) {
        let waiting = self.what_if.waiting(&format!("group/{group}").into());
        let count = waiting.iter().filter(|(uid, _)| !uid.starts_with(admission::UID_PREFIX)).count();
        if count > 0 {
            self.note(format!(
                "the group {group} has {} waiting already, counted with these",
                counted(count, "pod")
            ));
        }
    }

    /// Adds the workload's pods and claims, and appends the pods' UIDs.
    fn create(&mut self, workload: &Workload, uids: &mut Vec<Name>) -> Result<()> {
        let (title, ours) =
            (workload.object.title(), self.scheduler_names.first().cloned().unwrap_or_default());
        for index in 0..workload.count {
            let mut pod = workload.pod(index, &self.namespace);
            let wanted = pod["spec"]["schedulerName"].as_str().unwrap_or("default-scheduler");
            if !self.scheduler_names.iter().any(|name| name == wanted) {
                self.note(format!(
                    "{title} is for {wanted}; to have it placed like this, set schedulerName: {ours}"
                ));
                pod["spec"]["schedulerName"] = ours.as_str().into();
            }
            self.admission
                .admit(&mut pod, &self.namespace)
                .map_err(|(at, why)| workload.error_at(at, &why))?;
            let read: Pod = ullage_k8s::decode(&pod).map_err(|why| workload.error_at("", &why))?;
            if !self.made.insert(format!("{}/{}", read.namespace, read.name)) {
                return Err(workload
                    .object
                    .error_at("/metadata/name", &format!("the pod {} is in the files twice", read.name)));
            }
            if let Some(group) = read.group.as_ref().map(|group| format!("{}/{group}", read.namespace))
                && self.groups.insert(group.clone())
            {
                self.note_members(&group);
            }
            for claim in workload.claims(&pod) {
                self.claim(claim).map_err(|why| workload.object.error_at("", &why))?;
            }
            self.what_if.add(&pod).map_err(|why| workload.error_at("", &why))?;
            uids.push(read.uid);
        }
        Ok(())
    }
}
