//! Where each parameter of an old model goes, under edits that apply in order.

use std::collections::{HashMap, HashSet};

use crate::{Error, Hit, Path, Template};

/// The first entries are the old leaves, in flatten order. Numbers are never reused.
pub type EntryId = usize;

/// An edit that fails changes nothing.
#[derive(Default)]
pub struct Ledger {
    paths: Vec<Path>,
    alive: Vec<bool>,
    /// The live entries, by spelling.
    spelled: HashMap<String, Vec<EntryId>>,
    /// By segment, the entries that have or had it. It is kept from the second search on.
    postings: Option<HashMap<String, Vec<EntryId>>>,
    searched: bool,
}

impl Ledger {
    pub fn new(paths: impl IntoIterator<Item = Path>) -> Self {
        let mut ledger = Self::default();
        for path in paths {
            ledger.push(path);
        }
        ledger
    }

    /// Where an entry is, or was when it was removed.
    pub fn path(&self, id: EntryId) -> Result<&Path, Error> {
        self.paths.get(id).ok_or(Error::UnknownEntry(id))
    }

    pub fn live(&self) -> impl Iterator<Item = (EntryId, &Path)> {
        let entries = self.paths.iter().enumerate();
        entries.filter(|&(id, _)| self.alive[id])
    }

    /// The live entries, in order, among which are all that have every segment of some row.
    ///
    /// With this, an edit that names one parameter costs the same in a model of any size.
    pub fn candidates(&mut self, rows: &[Vec<&str>]) -> Vec<EntryId> {
        // One scan costs less than building the postings.
        if !std::mem::replace(&mut self.searched, true) || rows.iter().any(Vec::is_empty) {
            return self.live().map(|(id, _)| id).collect();
        }
        let postings = self.postings.get_or_insert_with(|| {
            let mut postings = HashMap::new();
            let paths = self.paths.iter().enumerate();
            paths.for_each(|(id, path)| post(&mut postings, id, path));
            postings
        });
        let posting = |segment: &&str| postings.get(*segment).map_or(&[][..], Vec::as_slice);
        let rarest = |row: &Vec<&str>| row.iter().map(posting).min_by_key(|ids| ids.len());
        let mut ids: Vec<_> = rows.iter().filter_map(rarest).flatten().copied().collect();
        ids.retain(|&id| self.alive[id]);
        ids.sort_unstable();
        ids.dedup();
        ids
    }

    pub fn add(&mut self, path: Path) -> Result<EntryId, Error> {
        if let Some(&other) = self.at(path.text()).first() {
            return Err(collision(&path, &self.paths[other], &path));
        }
        Ok(self.push(path))
    }

    pub fn remove(&mut self, ids: &[EntryId]) -> Result<(), Error> {
        ids.iter().try_for_each(|&id| self.path(id).map(drop))?;
        ids.iter().for_each(|&id| self.unlist(id));
        Ok(())
    }

    /// Moves all the entries at once, so that they may swap places.
    pub fn rename(&mut self, hits: &[(EntryId, Hit)], new: &Template<'_>) -> Result<(), Error> {
        let moving: HashSet<_> = hits.iter().map(|&(id, _)| id).collect();
        let targets = self.targets(hits, new, &moving)?;
        moving.iter().for_each(|&id| self.unlist(id));
        for (&(id, _), target) in hits.iter().zip(targets) {
            self.paths[id] = target;
            self.list(id);
        }
        Ok(())
    }

    /// Adds an entry for each hit, and returns the new entries in the same order.
    pub fn copy(
        &mut self,
        hits: &[(EntryId, Hit)],
        new: &Template<'_>,
    ) -> Result<Vec<EntryId>, Error> {
        let targets = self.targets(hits, new, &HashSet::new())?;
        Ok(targets.into_iter().map(|path| self.push(path)).collect())
    }

    /// The entry for each new leaf: the one with its keys, or else the one with its spelling.
    pub fn assign(&self, leaves: &[Path]) -> Result<Vec<Option<EntryId>>, Error> {
        let mut taken = vec![false; self.paths.len()];
        let mut assigned = Vec::with_capacity(leaves.len());
        for leaf in leaves {
            let mut alike = self.at(leaf.text()).iter().copied();
            let exact = alike.find(|&id| !taken[id] && self.paths[id] == *leaf);
            exact.inspect(|&id| taken[id] = true);
            assigned.push(exact);
        }
        let mut claims = HashMap::new();
        for (leaf, slot) in leaves.iter().zip(&mut assigned) {
            if slot.is_some() {
                continue;
            }
            let mut free = self.at(leaf.text()).iter().filter(|&&id| !taken[id]);
            let Some(&id) = free.next() else { continue };
            if let Some(&other) = free.next() {
                let [a, b] = [id, other].map(|id| self.paths[id].clone());
                return Err(Error::Ambiguous(a, b));
            }
            if let Some(rival) = claims.insert(id, leaf) {
                return Err(Error::Ambiguous(rival.clone(), leaf.clone()));
            }
            *slot = Some(id);
        }
        Ok(assigned)
    }

    /// The new path for each hit, checked against one another and the entries that stay.
    fn targets(
        &self,
        hits: &[(EntryId, Hit)],
        new: &Template<'_>,
        leaving: &HashSet<EntryId>,
    ) -> Result<Vec<Path>, Error> {
        let apply = |(id, hit): &(EntryId, Hit)| new.apply(self.path(*id)?, hit);
        let targets = hits.iter().map(apply).collect::<Result<Vec<_>, _>>()?;
        let mut arrived: HashMap<&str, Vec<(&Path, &Path)>> = HashMap::new();
        for (&(id, _), target) in hits.iter().zip(&targets) {
            let source = &self.paths[id];
            let staying = (self.at(target.text()).iter())
                .filter(|other| !leaving.contains(other))
                .map(|&other| (&self.paths[other], &self.paths[other]));
            let earlier = arrived.entry(target.text()).or_default();
            // Two entries that were always spelled alike are still told apart by their keys.
            let clashes = |&(from, to): &(&Path, &Path)| {
                to == target || from == source || from.text() != source.text()
            };
            if let Some((from, _)) = staying.chain(earlier.iter().copied()).find(clashes) {
                return Err(collision(target, from, source));
            }
            earlier.push((source, target));
        }
        Ok(targets)
    }

    fn at(&self, spelling: &str) -> &[EntryId] {
        self.spelled.get(spelling).map_or(&[], Vec::as_slice)
    }

    fn push(&mut self, path: Path) -> EntryId {
        let id = self.paths.len();
        self.paths.push(path);
        self.alive.push(true);
        self.list(id);
        id
    }

    fn list(&mut self, id: EntryId) {
        self.alive[id] = true;
        let spelling = self.paths[id].text().to_owned();
        self.spelled.entry(spelling).or_default().push(id);
        if let Some(postings) = &mut self.postings {
            post(postings, id, &self.paths[id]);
        }
    }

    fn unlist(&mut self, id: EntryId) {
        self.alive[id] = false;
        if let Some(ids) = self.spelled.get_mut(self.paths[id].text()) {
            ids.retain(|&other| other != id);
        }
    }
}

fn post(postings: &mut HashMap<String, Vec<EntryId>>, id: EntryId, path: &Path) {
    for segment in path.segments() {
        match postings.get_mut(segment) {
            Some(ids) => ids.push(id),
            None => drop(postings.insert(segment.to_owned(), vec![id])),
        }
    }
}

fn collision(target: &Path, first: &Path, second: &Path) -> Error {
    Error::Collision {
        target: target.text().to_owned(),
        first: first.text().to_owned(),
        second: second.text().to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::path;
    use crate::{Address, Pattern};

    fn paths(dotted: &[&str]) -> Vec<Path> {
        dotted.iter().map(|text| path(text)).collect()
    }

    fn hits(ledger: &Ledger, old: &str) -> Vec<(EntryId, Hit)> {
        let pattern = Pattern::parse(old).unwrap();
        let hit = |(id, path)| Some((id, pattern.hit(path)?));
        ledger.live().filter_map(hit).collect()
    }

    fn rename(ledger: &mut Ledger, old: &str, new: &str) -> Result<(), Error> {
        let new = Address::Spelled(new.into());
        ledger.rename(&hits(ledger, old), &Template::parse(&new)?)
    }

    #[test]
    fn entries_can_swap() {
        let leaves = paths(&["a.w", "b.w"]);
        let mut ledger = Ledger::new(leaves.clone());
        rename(&mut ledger, "{a,b}", "{b,a}").unwrap();
        assert_eq!(ledger.assign(&leaves), Ok(vec![Some(1), Some(0)]));
    }

    #[test]
    fn a_collision_names_both_and_changes_nothing() {
        let leaves = paths(&["a.v", "a.w", "b.w"]);
        let mut ledger = Ledger::new(leaves.clone());
        let expected = collision(&leaves[2], &leaves[2], &leaves[1]);
        assert_eq!(rename(&mut ledger, "a", "b"), Err(expected));
        assert!(rename(&mut ledger, "*/w", "c").is_err());
        assert_eq!(ledger.assign(&leaves), Ok(vec![Some(0), Some(1), Some(2)]));
    }

    #[test]
    fn a_removed_entry_frees_its_path() {
        let mut ledger = Ledger::new(paths(&["a", "b"]));
        assert!(ledger.add(path("b")).is_err());
        ledger.remove(&[1]).unwrap();
        let new = Address::Spelled("b".into());
        let copied = ledger.copy(&hits(&ledger, "a"), &Template::parse(&new).unwrap());
        assert_eq!(copied, Ok(vec![2]));
        assert_eq!(ledger.assign(&paths(&["b"])), Ok(vec![Some(2)]));
    }

    #[test]
    fn candidates_follow_renames_and_removals() {
        let mut ledger = Ledger::new(paths(&["a.w", "b.w", "c.w"]));
        assert_eq!(ledger.candidates(&[vec!["a"]]), [0, 1, 2]);
        assert_eq!(ledger.candidates(&[vec!["w", "a"]]), [0]);
        rename(&mut ledger, "b", "d").unwrap();
        ledger.remove(&[0]).unwrap();
        assert_eq!(ledger.candidates(&[vec!["d"], vec!["a"]]), [1]);
        assert_eq!(ledger.candidates(&[vec![]]), [1, 2]);
    }

    #[test]
    fn exact_keys_win_over_spelling() {
        let ledger = Ledger::new(paths(&["a.b.c"]));
        let both = paths(&["a/b.c", "a.b.c"]);
        assert_eq!(ledger.assign(&both), Ok(vec![None, Some(0)]));
        assert_eq!(ledger.assign(&both[..1]), Ok(vec![Some(0)]));
        assert!(ledger.assign(&paths(&["a/b.c", "a.b/c"])).is_err());
    }
}
