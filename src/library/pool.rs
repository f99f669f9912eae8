//! Keeps loaded models resident within a memory budget, evicting the least recently used.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::Key;
use crate::engine::Model;

/// Each resident model keeps its files open.
const MAX_MODELS: usize = 64;

pub struct Pool<T = Model> {
    budget: u64,
    /// Least recently used first, each with its size.
    entries: Mutex<Vec<(Key, u64, Arc<T>)>>,
}

impl<T> Pool<T> {
    pub fn new(budget: u64) -> Self {
        Self { budget, entries: Mutex::default() }
    }

    fn entries(&self) -> MutexGuard<'_, Vec<(Key, u64, Arc<T>)>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn fits(&self, bytes: u64) -> bool {
        bytes <= self.budget
    }

    pub fn get(&self, key: Key) -> Option<Arc<T>> {
        let mut entries = self.entries();
        let at = entries.iter().position(|(held, ..)| *held == key)?;
        entries[at..].rotate_left(1);
        entries.last().map(|(.., model)| model.clone())
    }

    /// An evicted model's memory is freed when the last job that uses it ends.
    pub fn insert(&self, key: Key, bytes: u64, model: Arc<T>) {
        let mut entries = self.entries();
        entries.retain(|(held, ..)| *held != key);
        entries.push((key, bytes, model));
        while entries.len() > MAX_MODELS || entries.iter().map(|(_, bytes, _)| bytes).sum::<u64>() > self.budget {
            entries.remove(0);
        }
    }

    pub fn retain(&self, keep: impl Fn(&T) -> bool) {
        self.entries().retain(|(.., model)| keep(model));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::Digest;

    #[test]
    fn the_least_recently_used_model_makes_room() {
        let (pool, key) = (Pool::new(10), |name: &str| (uuid::Uuid::nil(), Digest::of(name)));
        pool.insert(key("a"), 4, Arc::new('a'));
        pool.insert(key("b"), 4, Arc::new('b'));
        pool.get(key("a"));
        pool.insert(key("c"), 4, Arc::new('c'));
        assert_eq!(["a", "b", "c"].map(|name| pool.get(key(name)).map(|model| *model)), [Some('a'), None, Some('c')]);
    }
}
