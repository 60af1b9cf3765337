//! What a hub name asks for: a repository, a revision of it, and perhaps one of its GGUF models.

use super::is_plain_name;

const HOSTS: [&str; 2] = ["hf.co/", "huggingface.co/"];

#[derive(Debug, PartialEq)]
pub struct Name<'a> {
    /// `OWNER/MODEL`.
    pub repository: &'a str,
    pub revision: &'a str,
    pub choice: Choice<'a>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Choice<'a> {
    /// The safetensors, or else the only GGUF model.
    Any,
    /// A GGUF model whose name has this type, such as `Q4_K_M`.
    Type(&'a str),
    /// The path of a GGUF file, or of one shard.
    File(&'a str),
}

impl<'a> Name<'a> {
    /// Reads `[hf.co/]OWNER/MODEL[:TYPE | /FILE.gguf][@REVISION]`, or the address of a file's page.
    pub fn parse(text: &'a str) -> Option<Self> {
        let address = text.strip_prefix("https://").unwrap_or(text);
        let address = HOSTS.iter().find_map(|host| address.strip_prefix(host));
        let text = address.unwrap_or(text);
        let (text, mut revision) = text.split_once('@').unwrap_or((text, "main"));
        let (text, mut kind) = text.split_once(':').map_or((text, None), |(text, kind)| (text, Some(kind)));
        if let (None, Some((before, after))) = (kind, revision.split_once(':')) {
            revision = before;
            kind = Some(after);
        }
        let end = text.match_indices('/').nth(1).map_or(text.len(), |(at, _)| at);
        let (repository, rest) = text.split_at(end);
        let mut file = rest.strip_prefix('/');
        if address.is_some()
            && let Some(("blob" | "resolve", page)) = file.and_then(|file| file.split_once('/'))
        {
            let (named, path) = page.split_once('/')?;
            revision = named;
            file = Some(path);
        }
        let choice = match (kind, file) {
            (None, None) => Choice::Any,
            (Some(kind), None) if is_plain_name(kind) => Choice::Type(kind),
            (None, Some(file)) if is_gguf(file) => Choice::File(file),
            _ => return None,
        };
        let is_plain = repository.contains('/') && repository.split('/').chain(revision.split('/')).all(is_plain_name);
        is_plain.then_some(Self { repository, revision, choice })
    }
}

/// Whether `path` names a GGUF file, and cannot lead out of a folder that it is joined to.
pub fn is_gguf(path: &str) -> bool {
    let is_odd = |character: char| character.is_control() || "\\:".contains(character);
    let stays_inside = path.split('/').all(|part| !matches!(part, "" | "." | "..")) && !path.contains(is_odd);
    stays_inside && path.to_ascii_lowercase().ends_with(".gguf")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_spelling_gives_its_revision_and_choice() {
        let spellings = [
            ("a/b", "main", Choice::Any),
            ("hf.co/a/b:q4_k_m", "main", Choice::Type("q4_k_m")),
            ("a/b:Q8_0@refs/pr/1", "refs/pr/1", Choice::Type("Q8_0")),
            ("a/b@v2:Q8_0", "v2", Choice::Type("Q8_0")),
            ("a/b/blob/x y.GGUF@v2", "v2", Choice::File("blob/x y.GGUF")),
            ("https://huggingface.co/a/b/blob/v2/c/d.gguf", "v2", Choice::File("c/d.gguf")),
        ];
        for (text, revision, choice) in spellings {
            assert_eq!(Name::parse(text), Some(Name { repository: "a/b", revision, choice }), "{text}");
        }
        for text in
            ["a", "a/b/c", "a/b:", "a/b@", "a/b@../x", "a/b/../c.gguf", "a/b/c.gguf:Q4_0", "../a/b.gguf", "/a/b.gguf"]
        {
            assert_eq!(Name::parse(text), None, "{text}");
        }
    }
}
