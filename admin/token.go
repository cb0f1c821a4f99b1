package admin

import (
	"crypto/sha256"
	"crypto/subtle"
	"fmt"
	"net/http"
	"strings"

	"github.com/dueq/dueq/internal/api"
)

// RequireToken lets through only requests that show the token, which must be
// long and random: as a bearer token, or once as the parameter "token", after
// which a browser has it in a cookie. An empty token lets nothing through.
func RequireToken(token string, next http.Handler) http.Handler {
	// Browsers share a host's cookies among its ports, so each token gets a name of its own.
	sum := sha256.Sum256([]byte(token))
	cookieName := fmt.Sprintf("dueq-%x", sum[:4])
	matches := func(shown string) bool {
		return token != "" && subtle.ConstantTimeCompare([]byte(shown), []byte(token)) == 1
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		cookie, noCookie := r.Cookie(cookieName)
		switch {
		case matches(r.URL.Query().Get("token")):
			http.SetCookie(w, &http.Cookie{Name: cookieName, Value: token, HttpOnly: true, Secure: r.TLS != nil, SameSite: http.SameSiteStrictMode})
		case matches(strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer ")):
		case noCookie != nil || !matches(cookie.Value):
			w.Header().Set("WWW-Authenticate", "Bearer")
			denial, _ := api.ErrorOf(fmt.Errorf("%w: the token is missing or wrong", api.ErrDenied))
			writeJSON(w, http.StatusUnauthorized, denial)
			return
		}
		next.ServeHTTP(w, r)
	})
}
