//! What release 1 exported and is no longer used.

#![allow(missing_docs)]

use crate::Mesh;

impl Mesh {
    #[deprecated = "does nothing: sleeping in an idle worker delayed all of its I/O"]
    pub fn coalesce_wakeups(&self, _is_on: bool) {}
}
