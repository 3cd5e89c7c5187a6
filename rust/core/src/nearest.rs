//! Suggestions for a pattern that matched nothing.

use std::collections::HashMap;

use crate::Pattern;

// Only this much of a pattern is looked at, which bounds the cost for each path.
const EXPANSIONS: usize = 4;
const SEGMENTS: usize = 12;
const BYTES: usize = 40;

/// A segment of the path that the pattern leaves out is cheaper than one wrong letter.
const SKIP: usize = 2;
const LETTER: usize = 3;

/// The positions of up to `count` of `paths`, the nearest to `pattern` first.
pub fn nearest(pattern: &str, paths: &[impl AsRef<str>], count: usize) -> Vec<usize> {
    let parsed = Pattern::parse(pattern);
    let rows: Vec<Vec<&str>> = match &parsed {
        Ok(parsed) => parsed.spellings().take(EXPANSIONS).collect(),
        Err(_) => vec![pattern.split('/').collect()],
    };
    let mut scores: Vec<_> = (0..paths.len()).map(|i| (usize::MAX, i)).collect();
    for row in &rows {
        let row = &row[row.len().saturating_sub(SEGMENTS)..];
        let mut known = HashMap::new();
        for (score, i) in &mut scores {
            *score = path_distance(row, paths[*i].as_ref(), &mut known).min(*score);
        }
    }
    scores.sort_unstable();
    scores.into_iter().take(count).map(|(_, i)| i).collect()
}

/// An edit distance over segments, to the best start of `path`. `known` remembers how far a
/// segment is from each of `row`, since models repeat a few names many times.
fn path_distance<'a>(row: &[&str], path: &'a str, known: &mut HashMap<&'a str, Costs>) -> usize {
    let absent = |glob: &str| LETTER * glob.bytes().take(BYTES).filter(|&b| b != b'*').count();
    let mut costs = [0; SEGMENTS + 1];
    for (i, glob) in row.iter().enumerate() {
        costs[i + 1] = costs[i] + absent(glob);
    }
    let mut best = costs[row.len()];
    for segment in path.split('/') {
        let letters = known.entry(segment).or_insert_with(|| {
            std::array::from_fn(|i| row.get(i).map_or(0, |glob| text_distance(glob, segment)))
        });
        let mut diagonal = costs[0];
        costs[0] += SKIP;
        for (i, &glob) in row.iter().enumerate() {
            let skipped = costs[i + 1] + if glob == "**" { 0 } else { SKIP };
            let paired = diagonal + LETTER * usize::from(letters[i]);
            diagonal = costs[i + 1];
            costs[i + 1] = paired.min(skipped).min(costs[i] + absent(glob));
        }
        best = best.min(costs[row.len()]);
    }
    best
}

type Costs = [u8; SEGMENTS];

/// Levenshtein's distance, with `*` free to stand for any run.
fn text_distance(glob: &str, text: &str) -> u8 {
    let text = &text.as_bytes()[..text.len().min(BYTES)];
    let mut costs: [u8; BYTES + 1] = std::array::from_fn(|i| i as u8);
    for wanted in glob.bytes().take(BYTES) {
        let step = u8::from(wanted != b'*');
        let mut diagonal = costs[0];
        costs[0] += step;
        for (i, &found) in text.iter().enumerate() {
            let paired = diagonal + step * u8::from(wanted != found);
            diagonal = costs[i + 1];
            costs[i + 1] = paired.min(costs[i].min(costs[i + 1]) + step);
        }
    }
    costs[text.len()]
}

#[cfg(test)]
mod tests {
    use super::nearest;

    #[test]
    fn the_intended_path_comes_first() {
        let paths = ["embed/table", "head/bias", "head/kernel", "layer_1/kernel"];
        for (pattern, expected) in [
            ("head/kernal", 2),
            ("bias", 1),
            ("layr_*", 3),
            ("**/tabel", 0),
            ("{x,haed}/bias", 1),
            ("params/head/kernel", 2),
            ("embed{", 0),
        ] {
            assert_eq!(nearest(pattern, &paths, 1), [expected], "{pattern}");
        }
    }
}
