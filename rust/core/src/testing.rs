//! Small trees for tests. Keys are written apart with `.`, so that they may contain `/`.

use crate::{Arena, NewNode, NodeId, Path, ROOT};

pub fn path(dotted: &str) -> Path {
    dotted.split('.').collect()
}

/// Builds the tree with these leaves, given in flatten order. A key of digits is a position.
pub fn arena(leaves: &[&str]) -> Arena {
    let mut tree = Arena::default();
    let add = |tree: &mut Arena, parent, key: &str, leaf| {
        tree.open(NewNode {
            parent,
            key,
            named: key.parse::<usize>().is_err(),
            rank: tree.node_count(),
            class: 0,
            leaf,
        })
    };
    let mut open = vec![add(&mut tree, ROOT, "", false)];
    for leaf in leaves {
        let keys: Vec<_> = leaf.split('.').collect();
        let same = |(id, key): &(&NodeId, &&str)| tree.key(**id) == **key;
        let shared = open[1..].iter().zip(&keys).take_while(same).count();
        open.truncate(shared + 1);
        for (i, key) in keys.iter().enumerate().skip(shared) {
            open.push(add(&mut tree, open[i], key, i + 1 == keys.len()));
        }
        open.iter().for_each(|&id| tree.close(id));
    }
    tree
}

pub fn texts(tree: &Arena, ids: impl IntoIterator<Item = NodeId>) -> Vec<String> {
    let text = |id| tree.path(id).text().to_owned();
    ids.into_iter().map(text).collect()
}
