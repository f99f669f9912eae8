//! Keeps loaded models resident within a memory budget, evicting the least recently used that is not pinned.

use std::{
    collections::HashSet,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use super::Key;
use crate::{
    engine::Model,
    store::{Resident, tag},
};

/// Each resident model keeps its files open.
const MAX_MODELS: usize = 64;

pub struct Pool<T = Model> {
    pub budget: u64,
    state: Mutex<State<T>>,
}

struct State<T> {
    /// Least recently used first.
    entries: Vec<(Resident, Arc<T>)>,
    pinned: HashSet<String>,
}

impl<T> State<T> {
    fn is_pinned(&self, model: &Resident) -> bool {
        self.pinned.contains(&tag(model.project, model.digest))
    }
}

impl<T> Pool<T> {
    pub fn new(budget: u64) -> Self {
        Self { budget, state: Mutex::new(State { entries: Vec::new(), pinned: HashSet::new() }) }
    }

    fn state(&self) -> MutexGuard<'_, State<T>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn get(&self, key: Key) -> Option<Arc<T>> {
        let entries = &mut self.state().entries;
        let at = entries.iter().position(|(held, _)| (held.project, held.digest) == key)?;
        entries[at..].rotate_left(1);
        entries.last().map(|(_, model)| model.clone())
    }

    /// Makes a model, telling `make` whether it fits beside the pinned ones and will stay. An evicted
    /// model's memory is freed when the last job that uses it ends.
    pub fn admit<E>(&self, about: Resident, make: impl FnOnce(bool) -> Result<T, E>) -> Result<Arc<T>, E> {
        let mut state = self.state();
        state.entries.retain(|(held, _)| (held.project, held.digest) != (about.project, about.digest));
        let fits =
            |beside: Vec<u64>| beside.len() < MAX_MODELS && about.bytes + beside.iter().sum::<u64>() <= self.budget;
        let stays =
            fits(state.entries.iter().filter(|(held, _)| state.is_pinned(held)).map(|(held, _)| held.bytes).collect());
        let model = Arc::new(make(stays)?);
        if stays {
            while !fits(state.entries.iter().map(|(held, _)| held.bytes).collect())
                && let Some(oldest) = state.entries.iter().position(|(held, _)| !state.is_pinned(held))
            {
                state.entries.remove(oldest);
            }
            state.entries.push((about, model.clone()));
        }
        Ok(model)
    }

    /// Each as its tag.
    pub fn set_pinned(&self, pinned: &[String]) {
        self.state().pinned = pinned.iter().cloned().collect();
    }

    /// Evicts those that `unwanted` picks, which is told whether each is pinned. Says whether there were any.
    pub fn evict(&self, unwanted: impl Fn(&Resident, &T, bool) -> bool) -> bool {
        let mut state = self.state();
        let all = std::mem::take(&mut state.entries);
        let (gone, kept): (Vec<_>, _) =
            all.into_iter().partition(|(held, model)| unwanted(held, model, state.is_pinned(held)));
        state.entries = kept;
        !gone.is_empty()
    }

    pub fn residents(&self) -> Vec<Resident> {
        self.state().entries.iter().map(|(held, _)| held.clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use uuid::Uuid;

    use super::*;
    use crate::domain::Digest;

    /// Whether it stays.
    fn admit(pool: &Pool<bool>, name: &str, bytes: u64) -> bool {
        let about = Resident { project: Uuid::nil(), model: name.parse().unwrap(), digest: Digest::of(name), bytes };
        *pool.admit(about, Ok::<_, ()>).unwrap()
    }

    fn names(pool: &Pool<bool>) -> Vec<String> {
        pool.residents().iter().map(|held| held.model.to_string()).collect()
    }

    #[test]
    fn the_least_recently_used_model_makes_room() {
        let pool = Pool::new(10);
        assert!(admit(&pool, "a", 4) && admit(&pool, "b", 4));
        pool.get((Uuid::nil(), Digest::of("a")));
        assert!(admit(&pool, "c", 4) && !admit(&pool, "huge", 11));
        assert_eq!(names(&pool), ["a", "c"]);
    }

    #[test]
    fn a_pinned_model_stays_and_one_that_does_not_fit_beside_it_is_not_kept() {
        let pool = Pool::new(10);
        pool.set_pinned(&[tag(Uuid::nil(), Digest::of("a"))]);
        assert!(admit(&pool, "a", 4) && admit(&pool, "b", 4) && admit(&pool, "c", 4) && !admit(&pool, "d", 7));
        assert_eq!(names(&pool), ["a", "c"]);
    }
}
