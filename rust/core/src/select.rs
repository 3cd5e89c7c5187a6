//! From a pattern to its nodes.

use crate::pattern::States;
use crate::{Arena, NodeId, Pattern, ROOT};

impl Arena {
    /// The outermost nodes that `pattern` matches, in flatten order.
    ///
    /// A match that ends at a `/` within a key counts for that key's node.
    pub fn select(&self, pattern: &Pattern) -> Vec<NodeId> {
        let mut found = Vec::new();
        for anchor in self.anchors(pattern) {
            let mut states = pattern.start();
            let mut top = ROOT;
            for id in self.descent(anchor) {
                if pattern.accepted(&states).is_some() {
                    break;
                }
                (states, top) = (pattern.after_key(&states, self.key(id)), id);
            }
            self.scan(pattern, top, states, &mut found);
        }
        self.outermost(found)
    }

    /// The outermost nodes for which `test` accepts the path, or the path up to a `/` in the key.
    pub fn select_by<E>(
        &self,
        mut test: impl FnMut(&str) -> Result<bool, E>,
    ) -> Result<Vec<NodeId>, E> {
        let (mut found, mut id) = (Vec::new(), ROOT);
        'nodes: while id < self.node_count() {
            let path = self.path(id);
            let inherited = path.prefixes().count() - self.key(id).split('/').count();
            for prefix in path.prefixes().skip(inherited) {
                if test(prefix)? {
                    found.push(id);
                    id = self.subtree(id).end;
                    continue 'nodes;
                }
            }
            id += 1;
        }
        Ok(found)
    }

    /// Subtrees that hold every match: those under the pattern's most telling plain segments.
    fn anchors(&self, pattern: &Pattern) -> Vec<NodeId> {
        // Building the index costs more than one scan.
        let Some(index) = self.index_if_built() else {
            return vec![ROOT];
        };
        let mut anchors = Vec::new();
        for literals in pattern.literals() {
            let postings = literals.map(|text| index.posting(text));
            match postings.min_by_key(|posting| posting.weight) {
                Some(posting) => anchors.extend(&posting.nodes),
                None => return vec![ROOT],
            }
        }
        self.outermost(anchors)
    }

    fn scan(&self, pattern: &Pattern, top: NodeId, states: States, found: &mut Vec<NodeId>) {
        if pattern.accepted(&states).is_some() {
            return found.push(top);
        }
        let mut open = vec![(self.subtree(top).end, states)];
        let mut id = top + 1;
        while let Some((end, above)) = open.last() {
            if id >= *end || above.is_empty() {
                id = *end;
                open.pop();
                continue;
            }
            let states = pattern.after_key(above, self.key(id));
            if pattern.accepted(&states).is_some() {
                found.push(id);
                id = self.subtree(id).end;
            } else {
                open.push((self.subtree(id).end, states));
                id += 1;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::Pattern;
    use crate::testing::{arena, texts};

    const LEAVES: [&str; 5] = ["a.b.w", "a.w", "l_0.w", "l_1.b", "mlp/~/lin.w"];

    #[test]
    fn patterns_select_the_same_with_and_without_the_index() {
        let cases: [(&str, &[&str]); 9] = [
            ("**", &[""]),
            ("a", &["a"]),
            ("*/w", &["a/w", "l_0/w"]),
            ("**/w", &["a/b/w", "a/w", "l_0/w", "mlp/~/lin/w"]),
            ("l_*/{w,b}", &["l_0/w", "l_1/b"]),
            ("{a,**/b}", &["a", "l_1/b"]),
            ("mlp", &["mlp/~/lin"]),
            ("mlp/*/lin/w", &["mlp/~/lin/w"]),
            ("w", &[]),
        ];
        let (plain, indexed) = (arena(&LEAVES), arena(&LEAVES));
        indexed.build_index();
        for (text, expected) in cases {
            let pattern = Pattern::parse(text).unwrap();
            assert_eq!(texts(&plain, plain.select(&pattern)), expected, "{text}");
            assert_eq!(indexed.select(&pattern), plain.select(&pattern), "{text}");
        }
    }

    #[test]
    fn a_test_sees_each_prefix_once() {
        let mut seen = Vec::new();
        let found = arena(&["a/b.c", "d.e"]).select_by(|text| {
            seen.push(text.to_owned());
            Ok::<_, ()>(text == "d")
        });
        assert_eq!(seen, ["", "a", "a/b", "a/b/c", "d"]);
        assert_eq!(found, Ok(vec![3]));
    }
}
