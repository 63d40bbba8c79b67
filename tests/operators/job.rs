//! The manual's job in other sizes.

use anyhow::Result;
use serde_json::{Value, json};
use ullage_sandbox::RUN_TIME_ANNOTATION;

use super::recipe::{Operator, Recipe};

/// The priority classes. Nothing preempts the service, which belongs to kube-scheduler.
pub(super) const PRIORITIES: [(&str, i32); 3] = [("normal", 100), ("urgent", 200), ("service", 300)];

/// Each pod takes all the GPUs of a node, except Ray's head, which takes none.
#[derive(Clone, Copy)]
pub(super) struct Job {
    pub(super) name: &'static str,
    pub(super) nodes: usize,
    /// The nodes that it can start with, if not all.
    pub(super) minimum: Option<usize>,
    pub(super) priority: &'static str,
    /// For Ray, the pods in each replica of its workers.
    pub(super) hosts: usize,
}

impl Job {
    pub(super) const fn new(name: &'static str, nodes: usize) -> Self {
        Self { name, nodes, minimum: None, priority: "normal", hosts: 1 }
    }

    pub(super) fn manifest(self, recipe: &Recipe, name: &str) -> Result<Value> {
        let yaml = recipe.job.replace("my-job", name).replace("my-priority", self.priority);
        let mut object: Value = serde_saphyr::from_str(&yaml)?;
        let spec = &mut object["spec"];
        match recipe.operator {
            Operator::Training => {
                let replicas = &mut spec["pytorchReplicaSpecs"];
                replicas["Worker"]["replicas"] = json!(self.nodes - 1);
                // With `replicas: 0` the operator creates and deletes a worker over and over.
                if self.nodes == 1 {
                    *replicas = json!({"Master": replicas["Master"]});
                }
                if let Some(minimum) = self.minimum {
                    spec["runPolicy"]["schedulingPolicy"]["minAvailable"] = json!(minimum);
                }
            }
            Operator::KubeRay => {
                spec["workerGroupSpecs"][0]["replicas"] = json!(self.nodes / self.hosts);
                spec["workerGroupSpecs"][0]["numOfHosts"] = json!(self.hosts);
                if let Some(minimum) = self.minimum {
                    spec["enableInTreeAutoscaling"] = json!(true);
                    spec["workerGroupSpecs"][0]["minReplicas"] = json!(minimum / self.hosts);
                }
            }
            Operator::Volcano => {
                spec["tasks"][1]["replicas"] = json!(self.nodes - 1);
                spec["minAvailable"] = json!(self.minimum.unwrap_or(self.nodes));
                // The simulated kubelets end the pods of any kind called Job after two seconds.
                for task in 0..2 {
                    spec["tasks"][task]["template"]["metadata"]["annotations"][RUN_TIME_ANNOTATION] =
                        json!("1h");
                }
            }
        }
        Ok(object)
    }
}
