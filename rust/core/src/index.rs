//! From a key to the nodes that have it.

use std::collections::HashMap;

use crate::{Arena, ClassId, NodeId};

#[derive(Default)]
pub(crate) struct Posting {
    /// Ordered by parent, then by position.
    pub nodes: Vec<NodeId>,
    /// How many nodes their subtrees hold.
    pub weight: usize,
}

pub(crate) struct KeyIndex {
    /// A key that contains `/` is listed whole, and under each of its segments too.
    postings: HashMap<Box<str>, Posting>,
    containers: HashMap<ClassId, Vec<NodeId>>,
    pub longest_key: usize,
}

impl KeyIndex {
    pub fn new(arena: &Arena) -> Self {
        let mut index = Self {
            postings: HashMap::new(),
            containers: HashMap::new(),
            longest_key: 0,
        };
        for parent in (0..arena.node_count()).filter(|&id| !arena.is_leaf(id)) {
            let class = arena.class(parent);
            index.containers.entry(class).or_default().push(parent);
            for id in arena.children(parent) {
                let (key, weight) = (arena.key(id), arena.subtree(id).len());
                index.longest_key = index.longest_key.max(key.len());
                index.post(key, id, weight);
                if key.contains('/') {
                    key.split('/').for_each(|part| index.post(part, id, weight));
                }
            }
        }
        index
    }

    fn post(&mut self, text: &str, id: NodeId, weight: usize) {
        let posting = match self.postings.get_mut(text) {
            Some(posting) => posting,
            None => self.postings.entry(text.into()).or_default(),
        };
        if posting.nodes.last() != Some(&id) {
            posting.nodes.push(id);
            posting.weight += weight;
        }
    }

    /// The nodes whose key is `text`, or has it as a segment.
    pub fn posting(&self, text: &str) -> &Posting {
        static EMPTY: Posting = Posting {
            nodes: Vec::new(),
            weight: 0,
        };
        self.postings.get(text).unwrap_or(&EMPTY)
    }

    pub fn containers(&self, class: ClassId) -> &[NodeId] {
        self.containers.get(&class).map_or(&[], Vec::as_slice)
    }
}

impl Arena {
    /// The children of `parent` with this key. There are two when, say, `0` is beside `"0"`.
    pub(crate) fn children_at(&self, parent: NodeId, key: &str) -> impl Iterator<Item = NodeId> {
        let nodes = &self.index().posting(key).nodes;
        let first = nodes.partition_point(|&id| self.parent(id) < Some(parent));
        nodes[first..]
            .iter()
            .copied()
            .take_while(move |&id| self.parent(id) == Some(parent))
            .filter(move |&id| self.key(id) == key)
    }
}
