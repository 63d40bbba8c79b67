//! Interning, so that a process has one copy of what many pods have in common.

use std::{hash::Hash, sync::Arc};

use foldhash::HashSet;

/// A pool is not swept while it is smaller than this.
const MIN_SWEPT: usize = 256;

/// A value that replicas have in common.
pub trait Shared {
    /// An equal value, interned so that equal values share their memory.
    #[must_use]
    fn shared(self: Arc<Self>) -> Arc<Self>;
}

/// Values that only the pool still has are dropped each time that it doubles.
pub(crate) struct Pool<T: ?Sized> {
    values: HashSet<Arc<T>>,
    after_sweep: usize,
}

impl<T: ?Sized> Default for Pool<T> {
    fn default() -> Self {
        Self { values: HashSet::default(), after_sweep: 0 }
    }
}

impl<T: Eq + Hash + ?Sized> Pool<T> {
    pub(crate) fn share(&mut self, value: Arc<T>) -> Arc<T> {
        if let Some(known) = self.values.get(&value) {
            return known.clone();
        }
        if self.values.len() >= MIN_SWEPT.max(2 * self.after_sweep) {
            self.values.retain(|value| Arc::strong_count(value) > 1);
            self.after_sweep = self.values.len();
        }
        self.values.insert(value.clone());
        value
    }
}

/// Implements [`Shared`] for a type, with a pool of its own.
macro_rules! pooled {
    ($kind:ty) => {
        impl $crate::Shared for $kind {
            fn shared(self: std::sync::Arc<Self>) -> std::sync::Arc<Self> {
                use std::sync::{LazyLock, Mutex, PoisonError};
                static POOL: LazyLock<Mutex<$crate::shared::Pool<$kind>>> = LazyLock::new(Mutex::default);
                POOL.lock().unwrap_or_else(PoisonError::into_inner).share(self)
            }
        }
    };
}
pub(crate) use pooled;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_shared_while_it_is_used_and_the_rest_do_not_pile_up() {
        let mut pool = Pool::default();
        let kept = pool.share(Arc::new(0));
        for value in 1..10_000 {
            pool.share(Arc::new(value));
        }
        assert!(Arc::ptr_eq(&kept, &pool.share(Arc::new(0))) && pool.values.len() <= MIN_SWEPT);
    }
}
