//! Read-copy-update: readers never wait, and never free what they read.

use std::sync::Arc;

use arc_swap::ArcSwap;

/// Replaces a value that workers read, and frees the old ones on its own thread.
pub struct Publisher<T> {
    current: Arc<ArcSwap<T>>,
    retired: Vec<Arc<T>>,
}

impl<T> Publisher<T> {
    pub fn new(value: T) -> Self {
        Self { current: Arc::new(ArcSwap::from_pointee(value)), retired: Vec::new() }
    }

    pub fn publish(&mut self, value: T) {
        self.retired.push(self.current.swap(Arc::new(value)));
        self.collect();
    }

    /// Frees the old values that no reader holds any more, and says whether that was all of them.
    pub fn collect(&mut self) -> bool {
        // A swap turns every reader's borrow into a counted reference, so a count of one is ours alone.
        self.retired.retain(|old| Arc::strong_count(old) > 1);
        self.retired.is_empty()
    }

    /// A copy, which may be kept for long without counting as a reader.
    pub fn current(&self) -> Arc<T>
    where
        T: Clone,
    {
        Arc::new(T::clone(&self.current.load()))
    }

    /// The readers' end.
    pub fn reader(&self) -> Arc<ArcSwap<T>> {
        self.current.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_value_is_freed_by_the_publisher_after_its_last_reader_lets_go() {
        let old = Arc::new(());
        let mut publisher = Publisher::new(old.clone());
        let borrowed = publisher.reader().load();
        publisher.publish(Arc::new(()));
        drop(borrowed);
        assert_eq!(Arc::strong_count(&old), 2, "the reader freed it");
        publisher.collect();
        assert_eq!(Arc::strong_count(&old), 1);
    }
}
