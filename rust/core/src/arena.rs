//! A tree's structure as one flat array, in flatten order.

use std::ops::Range;
use std::sync::OnceLock;

use crate::Path;
use crate::index::KeyIndex;

/// A node's position in its arena. A subtree is a range of these.
pub type NodeId = usize;
/// Stands for a node's type. The caller chooses the numbers.
pub type ClassId = usize;

pub const ROOT: NodeId = 0;
/// The most containers that may be nested in one another.
pub const MAX_DEPTH: usize = 500;
/// The most nodes in a tree. A few containers that share children can stand for far more.
pub const MAX_NODES: usize = 10_000_000;

/// A node to be added, as its parent sees it.
pub struct NewNode<'a> {
    pub parent: NodeId,
    pub key: &'a str,
    /// The key is a field or a dict key, and not a position.
    pub named: bool,
    /// The position in the parent's own order, which for a dict is not flatten order.
    pub rank: usize,
    pub class: ClassId,
    pub leaf: bool,
}

struct Node {
    key_end: usize,
    parent: u32,
    end: u32,
    rank: u32,
    class: u32,
    named: bool,
    leaf: bool,
}

#[derive(Default)]
pub struct Arena {
    nodes: Vec<Node>,
    /// All keys, end to end.
    keys: String,
    index: OnceLock<KeyIndex>,
    leaves_before: OnceLock<Vec<usize>>,
}

impl Arena {
    /// Adds a node. Its descendants must follow, and then [`Arena::close`].
    pub fn open(&mut self, node: NewNode<'_>) -> NodeId {
        let id = self.nodes.len();
        self.keys.push_str(node.key);
        self.nodes.push(Node {
            key_end: self.keys.len(),
            parent: node.parent as u32,
            end: id as u32 + 1,
            rank: node.rank as u32,
            class: node.class as u32,
            named: node.named,
            leaf: node.leaf,
        });
        id
    }

    pub fn close(&mut self, id: NodeId) {
        self.nodes[id].end = self.nodes.len() as u32;
    }

    /// Takes back the last node, which must not be the root.
    pub fn discard_last(&mut self) {
        self.nodes.pop();
        self.keys
            .truncate(self.nodes.last().map_or(0, |node| node.key_end));
    }

    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }

    pub fn key(&self, id: NodeId) -> &str {
        let start = id.checked_sub(1).map_or(0, |i| self.nodes[i].key_end);
        &self.keys[start..self.nodes[id].key_end]
    }

    pub fn parent(&self, id: NodeId) -> Option<NodeId> {
        (id != ROOT).then(|| self.nodes[id].parent as usize)
    }

    pub fn rank(&self, id: NodeId) -> usize {
        self.nodes[id].rank as usize
    }

    pub fn class(&self, id: NodeId) -> ClassId {
        self.nodes[id].class as usize
    }

    pub fn is_named(&self, id: NodeId) -> bool {
        self.nodes[id].named
    }

    pub fn is_leaf(&self, id: NodeId) -> bool {
        self.nodes[id].leaf
    }

    /// The node and everything below it.
    pub fn subtree(&self, id: NodeId) -> Range<NodeId> {
        id..self.nodes[id].end as usize
    }

    pub fn leaves(&self, id: NodeId) -> impl Iterator<Item = NodeId> {
        self.subtree(id).filter(|&node| self.is_leaf(node))
    }

    /// For each node, and for the end, how many leaves come before it. No node may be added after.
    pub fn leaves_before(&self) -> &[usize] {
        self.leaves_before.get_or_init(|| {
            let counts = self.nodes.iter().scan(0, |count, node| {
                *count += usize::from(node.leaf);
                Some(*count)
            });
            std::iter::once(0).chain(counts).collect()
        })
    }

    pub fn children(&self, id: NodeId) -> impl Iterator<Item = NodeId> {
        let end = self.subtree(id).end;
        let within = move |node: NodeId| (node < end).then_some(node);
        std::iter::successors(within(id + 1), move |&node| within(self.subtree(node).end))
    }

    /// The nodes on the way down to `id`, without the root and with `id`.
    pub fn descent(&self, id: NodeId) -> Vec<NodeId> {
        let mut nodes: Vec<_> = std::iter::successors(Some(id), |&n| self.parent(n)).collect();
        nodes.pop();
        nodes.reverse();
        nodes
    }

    pub fn path(&self, id: NodeId) -> Path {
        self.descent(id).iter().map(|&n| self.key(n)).collect()
    }

    /// The root, `ids` and all their ancestors, each once, in flatten order.
    pub fn with_ancestors(&self, ids: &[NodeId]) -> Vec<NodeId> {
        let mut sorted = ids.to_vec();
        sorted.sort_unstable();
        let mut all = vec![ROOT];
        for id in sorted {
            // An ancestor at or before the previous node is that node's ancestor too.
            let (start, previous) = (all.len(), all[all.len() - 1]);
            all.extend(
                std::iter::successors(Some(id), |&n| self.parent(n)).take_while(|&n| n > previous),
            );
            all[start..].reverse();
        }
        all
    }

    /// Sorts `ids`, and drops those that repeat or lie below another.
    pub fn outermost(&self, mut ids: Vec<NodeId>) -> Vec<NodeId> {
        ids.sort_unstable();
        ids.dedup_by(|later, earlier| self.subtree(*earlier).contains(later));
        ids
    }

    /// Builds the key index now, so that no later query pays for it. No node may be added after.
    pub fn build_index(&self) {
        self.index();
    }

    pub(crate) fn index(&self) -> &KeyIndex {
        self.index.get_or_init(|| KeyIndex::new(self))
    }

    pub(crate) fn index_if_built(&self) -> Option<&KeyIndex> {
        self.index.get()
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::{arena, texts};

    #[test]
    fn children_skip_over_subtrees() {
        let tree = arena(&["a.x", "a.y", "b", "c.z"]);
        assert_eq!(texts(&tree, tree.children(0)), ["a", "b", "c"]);
        assert_eq!(texts(&tree, tree.leaves(1)), ["a/x", "a/y"]);
    }

    #[test]
    fn shared_ancestors_appear_once() {
        let tree = arena(&["a.x", "a.y", "b", "c.z"]);
        assert_eq!(tree.with_ancestors(&[6, 3, 2, 3]), [0, 1, 2, 3, 5, 6]);
        assert_eq!(tree.outermost(vec![6, 3, 1, 6]), [1, 6]);
    }
}
