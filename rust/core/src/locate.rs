//! From a path to its node.

use crate::{Address, Arena, Error, NodeId, Path, ROOT};

impl Arena {
    /// The node at `address`, if there is one.
    pub fn locate(&self, address: &Address) -> Result<Option<NodeId>, Error> {
        let mut whole = self.reach(address);
        whole.retain(|(_, rest)| rest.is_none());
        Ok(self.only(whole)?.map(|(id, _)| id))
    }

    /// The deepest node on the way to `address`, and the keys that lead on from there.
    pub fn deepest(&self, address: &Address) -> Result<(NodeId, Path), Error> {
        let mut reached = self.reach(address);
        let least = reached.iter().map(|&(_, rest)| rest).min();
        reached.retain(|&(_, rest)| Some(rest) == least);
        let (id, rest) = self.only(reached)?.unwrap_or((ROOT, None));
        let keys = match (address, rest) {
            (_, None) => Path::default(),
            (Address::Spelled(text), Some(n)) => text[text.len() - n..].split('/').collect(),
            (Address::Exact(path), Some(n)) => path.keys().skip(path.keys().len() - n).collect(),
        };
        Ok((id, keys))
    }

    /// For each leaf of `tree` below `top`: the leaf of `self` at or above the same keys, counted
    /// in flatten order, and how many keys lead to that one.
    pub fn owners(&self, tree: &Arena, top: NodeId) -> Vec<Option<(usize, usize)>> {
        let before = self.leaves_before();
        let mut twins = vec![None; tree.subtree(top).len()];
        twins[0] = Some((ROOT, 0));
        for parent in tree.subtree(top) {
            let Some((twin, depth)) = twins[parent - top] else {
                continue;
            };
            // Most trees have the same keys in the same order, and need no index.
            let (mut expected, mut in_step) = (self.children(twin), true);
            for id in tree.children(parent) {
                let next = expected.next().filter(|&n| self.key(n) == tree.key(id));
                in_step &= next.is_some();
                twins[id - top] = match next {
                    _ if self.is_leaf(twin) => Some((twin, depth)),
                    Some(next) if in_step => Some((next, depth + 1)),
                    _ => self.namesake(twin, tree, id).map(|n| (n, depth + 1)),
                };
            }
        }
        let owner = |(twin, depth)| self.is_leaf(twin).then(|| (before[twin], depth));
        let of_leaf = |id: NodeId| twins[id - top].and_then(owner);
        tree.leaves(top).map(of_leaf).collect()
    }

    /// The child of `parent` that reads as `id` does in `tree`. Two that read alike pair in order.
    fn namesake(&self, parent: NodeId, tree: &Arena, id: NodeId) -> Option<NodeId> {
        let key = tree.key(id);
        let mut alike = self.children_at(parent, key);
        let (first, second) = (alike.next()?, alike.next());
        let nth = second.and_then(|_| {
            let mut siblings = tree.children_at(tree.parent(id)?, key);
            self.children_at(parent, key)
                .nth(siblings.position(|n| n == id)?)
        });
        Some(nth.unwrap_or(first))
    }

    /// Every node on the way to `address`, with how much of it is left, in bytes or keys.
    fn reach(&self, address: &Address) -> Vec<Reached> {
        match address {
            Address::Spelled(text) => self.reach_spelled(text),
            Address::Exact(path) => {
                let count = path.keys().len();
                let left = |depth: usize| (depth < count).then(|| count - depth);
                let (mut reached, mut level) = (vec![(ROOT, left(0))], 0..1);
                for (depth, key) in path.keys().enumerate() {
                    for i in level.clone() {
                        let children = self.children_at(reached[i].0, key);
                        reached.extend(children.map(|id| (id, left(depth + 1))));
                    }
                    level = level.end..reached.len();
                }
                reached
            }
        }
    }

    fn reach_spelled(&self, text: &str) -> Vec<Reached> {
        let longest = self.index().longest_key;
        let mut reached = vec![(ROOT, (!text.is_empty()).then_some(text.len()))];
        let mut next = 0;
        while let Some(&(parent, rest)) = reached.get(next) {
            next += 1;
            let Some(length) = rest else { continue };
            let rest = &text[text.len() - length..];
            let ends = rest.match_indices('/').map(|(i, _)| i).chain([length]);
            for end in ends.take_while(|&end| end <= longest) {
                let children = self.children_at(parent, &rest[..end]);
                reached.extend(children.map(|id| (id, length.checked_sub(end + 1))));
            }
        }
        // A key that is empty, at the top, is spelled like the root.
        if text.is_empty() {
            reached.extend(self.children_at(ROOT, "").map(|id| (id, None)));
        }
        reached
    }

    fn only(&self, found: Vec<Reached>) -> Result<Option<Reached>, Error> {
        match found[..] {
            [(a, _), (b, _), ..] => Err(Error::Ambiguous(self.path(a), self.path(b))),
            _ => Ok(found.first().copied()),
        }
    }
}

type Reached = (NodeId, Option<usize>);

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{arena, path};

    fn spelled(text: &str) -> Address {
        Address::Spelled(text.into())
    }

    #[test]
    fn a_spelling_finds_keys_with_slashes() {
        let tree = arena(&["mlp/~/linear.w"]);
        assert_eq!(tree.locate(&spelled("mlp/~/linear/w")), Ok(Some(2)));
        assert_eq!(tree.locate(&spelled("mlp")), Ok(None));
        assert_eq!(tree.locate(&spelled("")), Ok(Some(ROOT)));
    }

    #[test]
    fn only_exact_keys_tell_two_spellings_apart() {
        let tree = arena(&["a.b", "a/b"]);
        let ambiguous = Error::Ambiguous(path("a/b"), path("a.b"));
        assert_eq!(tree.locate(&spelled("a/b")), Err(ambiguous));
        assert_eq!(tree.locate(&Address::Exact(path("a.b"))), Ok(Some(2)));
    }

    #[test]
    fn deepest_gives_the_missing_keys() {
        let tree = arena(&["a.b.c"]);
        assert_eq!(tree.deepest(&spelled("a/b/x/y")), Ok((2, path("x.y"))));
        let exact = Address::Exact(path("a.x/y"));
        assert_eq!(tree.deepest(&exact), Ok((1, path("x/y"))));
    }

    #[test]
    fn a_leaf_owns_what_lies_at_or_below_its_keys() {
        let tree = arena(&["a.0", "a.1", "b.c", "d", "z"]);
        let owners = arena(&["a", "b.c", "d.e"]).owners(&tree, ROOT);
        assert_eq!(
            owners,
            [Some((0, 1)), Some((0, 1)), Some((1, 2)), None, None]
        );
    }
}
