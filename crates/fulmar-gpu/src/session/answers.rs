//! Reads back what a step's picks ask for.

use super::Session;
use crate::{
    kernels::{
        draft::Highest,
        sample::{FAILED, SLICE},
    },
    launch::Result,
    scratch::DECODE_ROWS,
};
use fulmar_core::{Pick, Picked, Shortlist, Step};

/// The reads that a queued step has started.
pub struct Asked {
    /// Only what they want of their logits.
    picks: Vec<Pick>,
    shortlists: Option<Highest>,
    /// Of the tokens, the logits and the shortlists.
    pub words: [usize; 3],
}

impl Session {
    fn stride(&self) -> usize {
        self.layers.vocabulary.next_multiple_of(SLICE)
    }

    pub(super) fn ask(&mut self, step: &Step) -> Result<Asked> {
        let wants = |&Pick { logits, logprobs, .. }: &Pick| Pick { logits, logprobs, ..Pick::default() };
        let picks: Vec<_> = step.picks().map(wants).collect();
        let shortlists = self.layers.selector().filter(|_| step.drafts).map(|&(_, kernel)| kernel);
        let words = [
            DECODE_ROWS,
            picks.iter().rposition(Pick::reads_logits).map_or(0, |last| (last + 1) * self.stride()),
            shortlists.map_or(0, |kernel| picks.len() * kernel.row_words()),
        ];
        let buffers =
            [&self.scratch.picked, &self.scratch.logits, &self.scratch.shortlists].map(Clone::clone);
        for (started, (buffer, count)) in
            buffers.into_iter().zip(words).enumerate().filter(|read| read.1.1 > 0)
        {
            if let Err(cause) = self.arena.queue.start_read(&buffer, 4 * count) {
                self.forget(&words[..started]);
                return Err(cause);
            }
        }
        Ok(Asked { picks, shortlists, words })
    }

    /// Takes back the latest reads, which were of these lengths.
    pub(super) fn forget(&mut self, words: &[usize]) {
        words.iter().filter(|&&count| count > 0).for_each(|_| self.arena.queue.forget_read());
    }

    pub(super) fn answer(&mut self, asked: &Asked) -> Result<Vec<Picked>> {
        let (stride, vocabulary, queue) = (self.stride(), self.layers.vocabulary, &mut self.arena.queue);
        // Every read is finished, whichever fails.
        let (tokens, mut answers) = (queue.finish_read(), Vec::new());
        let mut answer = |logits: &[u32]| {
            let Ok(tokens) = &tokens else { return };
            let token = |index: usize| Some(tokens[index]).filter(|&token| token != FAILED);
            let row = |index: usize| bytemuck::cast_slice(&logits[index * stride..][..vocabulary]);
            answers = Pick::answer_all(&asked.picks, token, row);
        };
        let answered = if asked.words[1] > 0 {
            queue.lend_read(&mut answer)
        } else {
            answer(&[]);
            Ok(())
        };
        let lists = if asked.words[2] > 0 { queue.finish_read() } else { Ok(Vec::new()) };
        let lists = tokens.and(answered).and(lists)?;
        for (index, answer) in answers.iter_mut().enumerate() {
            answer.shortlist = asked.shortlists.map(|kernel| {
                let (query, listed) =
                    lists[index * kernel.row_words()..][..kernel.row_words()].split_at(kernel.start);
                let listed =
                    listed.as_chunks().0.iter().map(|&[token, logit]| (token, f32::from_bits(logit)));
                let listed = listed
                    .filter(|&(token, logit)| (token as usize) < kernel.vocabulary && logit > Highest::NONE);
                Shortlist::new(listed, kernel.count, bytemuck::cast_slice(&query[..kernel.rank]))
            });
        }
        Ok(answers)
    }
}
