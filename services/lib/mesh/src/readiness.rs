//! Readiness, as the set of things that a service is still waiting for.

use tokio::sync::watch;

#[derive(Clone, Debug, Default)]
pub(crate) struct Readiness(watch::Sender<Vec<&'static str>>);

/// Keeps the service from being ready until this guard is dropped.
#[derive(Debug)]
#[must_use]
pub struct Pending {
    readiness: Readiness,
    what: &'static str,
}

impl Readiness {
    pub(crate) fn pending(&self, what: &'static str) -> Pending {
        self.0.send_modify(|pending| pending.push(what));
        Pending { readiness: self.clone(), what }
    }

    pub(crate) fn subscribe(&self) -> watch::Receiver<Vec<&'static str>> {
        self.0.subscribe()
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.readiness.0.send_modify(|pending| {
            if let Some(index) = pending.iter().position(|&what| what == self.what) {
                pending.remove(index);
            }
        });
    }
}
