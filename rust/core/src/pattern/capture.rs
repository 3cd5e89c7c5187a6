//! What a pattern's wildcards and braces stood for in one path.

use super::Pattern;
use super::parse::{Expansion, Segment};
use super::wild::{align, align_text};
use crate::Path;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Capture {
    pub text: String,
    /// For braces, the choice taken and the number of choices.
    pub choice: Option<(usize, usize)>,
}

/// A match of the start of a path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hit {
    /// How many segments matched.
    pub segments: usize,
    /// One for each wildcard and each pair of braces that is not inside braces.
    pub captures: Vec<Capture>,
}

impl Hit {
    /// Matches if `path` starts with exactly the keys of `start`.
    pub fn exact(start: &Path, path: &Path) -> Option<Self> {
        let same = path.keys().take(start.keys().len()).eq(start.keys());
        same.then(|| Self {
            segments: start.segments().count(),
            captures: Vec::new(),
        })
    }
}

impl Pattern {
    /// Matches the shortest start of `path` that it can, except that a final `**` takes the rest.
    pub fn hit(&self, path: &Path) -> Option<Hit> {
        let mut rest = path.segments();
        let (mut states, mut matched) = (self.start(), Vec::new());
        let row = loop {
            if let Some(row) = self.accepted(&states) {
                break &self.expansions[row];
            }
            let segment = rest.next().filter(|_| !states.is_empty())?;
            states = self.after(&states, segment);
            matched.push(segment);
        };
        if let Some(Segment::Deep) = row.segments.last() {
            matched.extend(rest);
        }
        Some(Hit {
            segments: matched.len(),
            captures: row.captures(&matched),
        })
    }
}

impl Expansion {
    /// `matched` must match this expansion.
    fn captures(&self, matched: &[&str]) -> Vec<Capture> {
        let steps = &self.segments;
        let mut starts = vec![matched.len(); steps.len() + 1];
        align(
            steps.len(),
            matched.len(),
            |step| matches!(steps[step], Segment::Deep),
            |step, item| steps[step].matches(matched[item]),
            |step, item| starts[step] = item,
        );

        // Spell the match in the pattern's own layout, and note where each byte of the pattern
        // landed. A `**` that took nothing leaves an empty segment.
        let (mut text, mut landed) = (String::new(), Vec::new());
        for (i, step) in steps.iter().enumerate() {
            let taken = matched[starts[i]..starts[i + 1]].join("/");
            let mut offsets = vec![0; step.text().len()];
            align_text(step.text(), &taken, |byte, offset| offsets[byte] = offset);
            landed.extend(offsets.iter().map(|offset| text.len() + offset));
            text.push_str(&taken);
            landed.push(text.len());
            text.push('/');
        }
        landed.push(text.len());

        let capture = |group: &super::parse::Group| Capture {
            text: text[landed[group.bytes.start]..landed[group.bytes.end]].to_owned(),
            choice: group.choice,
        };
        self.groups.iter().map(capture).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn captures(pattern: &str, path: &str) -> Option<(usize, Vec<String>)> {
        let hit = Pattern::parse(pattern).unwrap().hit(&Path::split(path))?;
        let texts = hit.captures.into_iter().map(|capture| capture.text);
        Some((hit.segments, texts.collect()))
    }

    #[test]
    fn wildcards_and_braces_capture_in_order() {
        let cases: [(&str, &str, usize, &[&str]); 8] = [
            ("layer_*", "layer_12/w", 1, &["12"]),
            ("*_*", "a_b_c", 1, &["a", "b_c"]),
            ("**/w", "a/b/w/w", 3, &["a/b"]),
            ("**/w", "w", 1, &[""]),
            ("a/**", "a/b/c", 3, &["b/c"]),
            ("{q,k*}_p/*", "key_p/w", 2, &["key", "w"]),
            ("{a/b,c}/é*é", "a/b/éüé", 3, &["a/b", "ü"]),
            ("{,x}", "y", 0, &[""]),
        ];
        for (pattern, path, segments, expected) in cases {
            let (found, texts) = captures(pattern, path).expect(pattern);
            assert_eq!(found, segments, "{pattern}");
            assert_eq!(texts, expected, "{pattern}");
        }
    }

    #[test]
    fn many_wildcards_fail_without_exhaustive_search() {
        assert_eq!(captures(&("*a".repeat(60) + "b"), &"a".repeat(200)), None);
        let pattern = "**/a/".repeat(60) + "b";
        assert_eq!(captures(&pattern, &"a/".repeat(200)), None);
    }
}
