//! Lookup by one name, at any depth.

use std::collections::HashSet;

use crate::{Arena, ClassId, NodeId, ROOT};

impl Arena {
    /// The nodes that are called `name` or are of one of `classes`, in the order that optax uses.
    ///
    /// That order goes by *holders*: the parent of a node found by name, or the node itself if it
    /// was found by class. The outermost holders come first, in flatten order. Then, holder by
    /// holder, the rule repeats within each child, in the holder's own order.
    pub fn find(&self, name: &str, classes: &[ClassId]) -> Vec<NodeId> {
        let index = self.index();
        let by_class = classes.iter().flat_map(|&class| index.containers(class));
        let by_name = (index.posting(name).nodes.iter())
            .filter(|&&id| self.is_named(id) && self.key(id) == name)
            .filter_map(|&id| Some((self.parent(id)?, id)));
        let mut found: Vec<_> = by_class.map(|&id| (id, id)).chain(by_name).collect();

        let holders: HashSet<_> = found.iter().map(|&(holder, _)| holder).collect();
        found.sort_by_cached_key(|&(holder, _)| {
            let (mut order, mut above) = (Vec::new(), ROOT);
            for id in self.descent(holder) {
                if holders.contains(&above) {
                    order.push((1, above, self.rank(id)));
                }
                above = id;
            }
            order.push((0, holder, 0));
            order
        });
        let mut seen = HashSet::new();
        let ids = found.into_iter().map(|(_, id)| id);
        ids.filter(|&id| seen.insert(id)).collect()
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::{arena, texts};

    #[test]
    fn outer_holders_come_first() {
        let tree = arena(&["0.a.x", "0.x", "1.x.x"]);
        let found = texts(&tree, tree.find("x", &[]));
        assert_eq!(found, ["0/x", "1/x", "0/a/x", "1/x/x"]);
    }

    #[test]
    fn positions_and_parts_of_keys_are_not_names() {
        let tree = arena(&["0.a/x"]);
        assert!(tree.find("0", &[]).is_empty());
        assert!(tree.find("x", &[]).is_empty());
        assert_eq!(tree.find("a/x", &[]), [2]);
    }

    #[test]
    fn a_node_found_both_ways_appears_once() {
        let tree = arena(&["x.y"]);
        assert_eq!(tree.find("x", &[0]), [0, 1]);
    }
}
