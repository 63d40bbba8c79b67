//! A service's tasks, and the signal that stops them.

use std::sync::{Arc, OnceLock};

use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::Fatal;

/// Tracks the tasks that shutdown waits for, and keeps the first error that stopped the service.
#[derive(Clone, Default)]
pub(crate) struct Tasks {
    stop: CancellationToken,
    tracker: TaskTracker,
    failure: Arc<OnceLock<Fatal>>,
}

impl Tasks {
    /// Runs `task` until it ends or the service stops.
    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tracker.spawn(self.stop.clone().run_until_cancelled_owned(task));
    }

    /// Runs a task that ends by itself once the service is stopping.
    pub(crate) fn spawn_draining(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tracker.spawn(task);
    }

    pub(crate) fn stopping(&self) -> impl Future<Output = ()> + Send + use<> {
        self.stop.clone().cancelled_owned()
    }

    pub(crate) fn stop(&self) {
        self.stop.cancel();
    }

    /// Stops the service with an error.
    pub(crate) fn fail(&self, error: Fatal) {
        let _ = self.failure.set(error);
        self.stop();
    }

    pub(crate) fn failure(&self) -> Option<&Fatal> {
        self.failure.get()
    }

    /// Completes when every task has ended.
    pub(crate) async fn join(self) {
        self.tracker.close();
        self.tracker.wait().await;
    }
}
