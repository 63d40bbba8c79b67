//! What the caches and the schedulers of a simulation act on.

use std::time::Duration;

use crate::{
    Options, Report, check::Checker, clock::Clock, kubernetes::Kubernetes, objects::Objects,
    translate::Translator,
};

/// Everything in a simulation except Ullage's processes.
pub(crate) struct World {
    pub(crate) clock: Clock,
    pub(crate) options: Options,
    pub(crate) kubernetes: Kubernetes,
    pub(crate) translator: Translator,
    pub(crate) checker: Checker,
    pub(crate) report: Report,
    pub(crate) log: Option<Log>,
}

type Log = Box<dyn FnMut(Duration, String)>;

impl World {
    pub(crate) fn log(&mut self, line: impl FnOnce(&Objects) -> String) {
        if let Some(log) = &mut self.log {
            log(self.clock.now, line(self.kubernetes.objects()));
        }
    }
}
